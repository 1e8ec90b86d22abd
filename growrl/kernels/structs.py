"""Records of numbers and pointers that Python fills in and kernels read.

A kernel gets one address and finds every array behind it. So a call costs no unboxing and no
reference counting, and no shape is part of a type: one compilation serves all networks.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, get_args, get_origin

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    lower_getattr_generic,
    lower_setattr_generic,
)
from numpy.typing import DTypeLike, NDArray

from growrl.kernels.compiler import Primitive, primitive, represent, routine

_CACHE_LINE = 64
_BYTE_POINTER = ir.IntType(8).as_pointer()
_SCALARS = {int: types.int64, float: types.float64}

# `Annotated[Any, Item]` is a pointer. Kernels index it, unchecked; Python assigns it an array, or a
# list if the items are structs.
Floats = Annotated[Any, np.float32]
Ints = Annotated[Any, np.int64]
Indices = Annotated[Any, np.int32]
Bytes = Annotated[Any, np.uint8]


def aligned(shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Zeros that start on a cache line, with a spare line after them for wide reads."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 2 * _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


class _StructType(types.Type):
    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.fields = fields
        super().__init__(f"growrl.{name}")


def _numba_type(annotation: Any) -> Any:
    if get_origin(annotation) is Annotated:
        return types.CPointer(_numba_type(get_args(annotation)[1]))
    if issubclass(annotation, Struct):
        return annotation.numba_type
    return _SCALARS.get(annotation) or getattr(types, np.dtype(annotation).name)


class Struct:
    """Subclasses annotate fields as `int`, `float`, a pointer or another struct. All start at 0.

    A struct keeps alive whatever it points to. `Subclass.at` is the primitive that turns an
    `address` back into the struct inside a kernel.
    """

    numba_type: ClassVar[Any]
    at: ClassVar[Primitive]
    _layout: ClassVar[np.dtype[Any]]
    _record: NDArray[Any]
    address: int

    def __init_subclass__(cls) -> None:
        fields = {name: _numba_type(kind) for name, kind in cls.__annotations__.items()}
        if hasattr(cls, "numba_type"):  # a struct begins with the fields of the one that it extends
            fields = cls.numba_type.fields | fields
        cls.numba_type = _StructType(cls.__name__, fields)
        cls._layout = np.dtype(
            [(name, "f8" if kind == types.float64 else "i8") for name, kind in fields.items()]
        )
        cls.at = primitive(cls.numba_type)(
            lambda builder, address: builder.inttoptr(address, _BYTE_POINTER)
        )

    def __init__(self, **fields: Any) -> None:
        record = np.zeros((), self._layout)
        vars(self).update(_record=record, address=record.ctypes.data, _tables={})
        for name, value in fields.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        kind = self.numba_type.fields[name]
        if isinstance(kind, types.Number):
            self._record[name] = value
            return
        vars(self)[name] = value
        if isinstance(value, Sequence):
            value = self._tables[name] = np.array([item.address for item in value], np.int64)
        elif isinstance(value, np.ndarray) and value.dtype.name != kind.dtype.name:
            raise TypeError(f"{name} points to {kind.dtype}, not to {value.dtype}.")
        self._record[name] = value.address if isinstance(value, Struct) else value.ctypes.data

    def __getattr__(self, name: str) -> Any:
        if name not in self.numba_type.fields:
            raise AttributeError(name)
        return self._record[name].item()

    def __reduce__(self) -> Any:
        raise TypeError("A struct holds addresses, so it cannot be copied.")


def address_of(function: Callable[..., None]) -> int:
    """Where kernels can `call` a function whose arguments are annotated as fields are."""
    kinds = (kind for name, kind in function.__annotations__.items() if name != "return")
    address: int = routine(function, *map(_numba_type, kinds)).address
    return address


represent(_StructType, lambda struct: _BYTE_POINTER)


@infer_getattr
class _StructFields(AttributeTemplate):
    key = _StructType

    generic_resolve: Any = staticmethod(lambda struct, name: struct.fields.get(name))


def _field(context: Any, builder: Any, struct: _StructType, value: Any, name: str) -> Any:
    place = builder.gep(value, [ir.IntType(64)(8 * list(struct.fields).index(name))])
    return builder.bitcast(place, context.get_value_type(struct.fields[name]).as_pointer())


def _get(context: Any, builder: Any, struct: _StructType, value: Any, name: str) -> Any:
    return builder.load(_field(context, builder, struct, value, name))


def _set(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    struct, given = signature.args
    value = context.cast(builder, values[1], given, struct.fields[name])
    builder.store(value, _field(context, builder, struct, values[0], name))


lower_getattr_generic(_StructType)(_get)
lower_setattr_generic(_StructType)(_set)
