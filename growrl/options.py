"""The base of every settings class: frozen, strict about names, lenient about how people type."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from growrl.errors import GrowrlError, PluginError, SettingError, suggest

_COUNT = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?) ?([km]?)")
_SHARE = r".*%|0?[.,]\d+|\d+(\.\d+)?e-\d+"
_SCALE = {"": 1, "k": 1_000, "m": 1_000_000}
_LARGEST_PERCENTAGE = 100_000

LARGEST = 10**10
"""The limit of every numeric setting that does not declare one: fifty times a long Atari run."""
MOST_EPISODES = 1_000_000  # in one validation or test
LIMITS = {"parameters": "parameters", "macs": "multiply-adds", "bytes": "bytes"}
"""What a budget can limit: each setting is `target_` and a key here."""
TARGETS = tuple(f"target_{key}" for key in LIMITS)


class TypedFloat(float):
    """A float that remembers its spelling: as a count, 5.000 may well mean five thousand."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


def parse_count(value: object) -> int:
    """A whole number, from forms such as 1000000, 1e6, "1_000_000", "500k" or "1.5M"."""
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    value = value.text if isinstance(value, TypedFloat) else value
    text = str(value).strip().lower().replace("_", "")
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3}){2,}", text):
        text = text.replace(",", "")
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise GrowrlError(f"{value!r} is ambiguous. Write it without a separator, as in 5000 or 5k")
    match = _COUNT.fullmatch(text)
    number = Decimal(match[1]) * _SCALE[match[2]] if match else None
    if number is None or number != int(number):
        fix = "Write it as in 500000, 5e5 or '500k'"
        raise GrowrlError(f"{value!r:.60} is not a whole number. {fix}")
    return int(number)


def read_share(value: Any) -> float:
    """A share of a network's size, from "5%" or 0.05."""
    value = _shown(value) if isinstance(value, int) else value
    text = str(value).strip().removesuffix("%").strip()
    percent = str(value).strip().endswith("%")
    if "," in text:
        raise GrowrlError(f"{value!r} is ambiguous. Use a decimal point, as in '0.5%'")
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", text) or float(text) == 0:
        raise GrowrlError(f"{value!r} is not a share above 0. Write it as in '5%' or 0.05")
    if float(text) > _LARGEST_PERCENTAGE:
        raise GrowrlError(_over_limit(value, _LARGEST_PERCENTAGE) + "%")
    if float(text) >= 1 and not percent:
        raise GrowrlError(f"{value!r} is ambiguous. Write a share as '{text}%'")
    return float(text) / 100 if percent else float(text)


def read_limit(value: object) -> int | float:
    """A limit on a size: a share, as a float, or else a count."""
    if isinstance(value, str | float) and re.fullmatch(_SHARE, str(value).strip()):
        if (share := read_share(value)) >= 1:
            raise GrowrlError(f"{value!r} leaves nothing to cut. Give a share under 100%")
        return share
    if (count := parse_count(value)) < 1:
        raise GrowrlError(f"{count} is not allowed. It must be greater than or equal to 1")
    return count


def part_of(whole: int, share: float) -> int:
    """`share` of `whole` parameters, rounded down to no less than one."""
    return max(1, int(share * whole + 1e-6))


Count = Annotated[int, BeforeValidator(parse_count)]
"""The type of a setting that is a whole number, which may be written as in 500k or 5e5."""
Share = Annotated[float, BeforeValidator(read_share)]
Limit = Annotated[Any, BeforeValidator(read_limit)]


def limit_of(field: FieldInfo) -> float:
    """The bound on a numeric setting: the one that it declares, or else `LARGEST`."""
    bounds = (getattr(rule, name, None) for rule in field.metadata for name in ("le", "lt"))
    return min((bound for bound in bounds if bound is not None), default=LARGEST)


def clean_key(key: object) -> str:
    """A setting's name as the classes spell it: `Batch-Size` becomes `batch_size`."""
    return str(key).strip().lower().replace("-", "_")


def clean_keys(values: Mapping[Any, Any]) -> dict[str, Any]:
    """`values` with clean keys. Two spellings of one key are an error."""
    cleaned: dict[str, Any] = {}
    for key, value in values.items():
        if clean_key(key) in cleaned:
            raise GrowrlError(f"The setting {clean_key(key)!r} is given twice. Remove one")
        cleaned[clean_key(key)] = value
    return cleaned


class Options(BaseModel):
    """Settings, each declared once: type, default, range, and a docstring that is its help.

    A number with no upper bound of its own has `LARGEST`. One that costs time or memory by its
    size should declare a lower one.

    A mistake raises `GrowrlError` with the setting's name and the range or nearest valid name.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            explained = explain(error)
            raise explained from explained.__cause__

    # Without this mark pydantic calls `__init__` for nested tables too, and loses their location.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def replace(self, **changes: Any) -> Self:
        """A checked copy with `changes` applied."""
        return type(self)(**{**self.model_dump(exclude_unset=True), **changes})

    @model_validator(mode="before")
    @classmethod
    def _read_as_typed(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        cleaned = clean_keys(values)
        for key, value in cleaned.items():
            if key not in cls.model_fields:
                raise SettingError(key, f"no such setting. {_nearest_setting(key, cls)}")
            if isinstance(value, bool) and cls.model_fields[key].annotation in (
                float,
                float | None,
            ):
                raise SettingError(key, f"{str(value).lower()} is not allowed. It must be a number")
            if isinstance(value, str):
                cleaned[key] = _read_word(key, value, cls.model_fields[key].annotation)
        return cleaned

    @field_validator("*")
    @classmethod
    def _within_limit(cls, value: Any, info: ValidationInfo) -> Any:
        limit = limit_of(cls.model_fields[str(info.field_name)])
        if isinstance(value, int | float) and value > limit:
            raise GrowrlError(_over_limit(value, limit))
        return value


def _over_limit(value: Any, limit: float) -> str:
    return f"{_shown(value)} is not allowed. It must be less than or equal to {limit:,.15g}"


def _shown(value: Any) -> str:
    """`value` in a few words. Python refuses to print an integer of thousands of digits."""
    if isinstance(value, int) and abs(value) >= 10**15:
        return f"{Decimal(value):.3g}"
    return f"{value!r:.60}"


def _nearest_setting(key: str, options: type[Options]) -> str:
    for table, field in options.model_fields.items():
        if key in getattr(field.annotation, "model_fields", ()):
            return f"Did you mean '{table}.{key}'?"
    return suggest(key, options.model_fields)


def _read_word(key: str, word: str, annotation: Any) -> str | None:
    """Match `word` to the setting's choices in any case. TOML has no null, so "none" is one."""
    members = [annotation, *get_args(annotation)]
    literals = [member for member in members if get_origin(member) is Literal]
    choices = {clean_key(choice): choice for member in literals for choice in get_args(member)}
    if clean_key(word) in choices:
        return str(choices[clean_key(word)])
    if type(None) in members and clean_key(word) == "none":
        return None
    if choices:
        raise SettingError(key, f"{word!r} is not a choice. {suggest(word, choices.values())}")
    return word


def explain(error: ValidationError) -> GrowrlError:
    """The first of pydantic's complaints as one line: `setting: cause. Fix.`"""
    first = error.errors()[0]
    # Pydantic also puts the names of union members and validators in a location.
    path = [str(part) for part in first["loc"] if re.fullmatch(r"[a-z_0-9]+", str(part))]
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, PluginError):
        return cause
    if isinstance(cause, SettingError):
        return SettingError(".".join([*path, cause.setting]), _sentence(cause.cause), cause.fix)
    message = _sentence(str(cause) if cause else _describe(first))
    return SettingError(".".join(path), message) if path else GrowrlError(message)


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."


def _describe(error: ErrorDetails) -> str:
    value = error["input"]
    if error["type"] == "missing":
        return "this setting is required"
    if error["type"] == "too_short":
        return "the list is empty. Give at least one"
    if error["type"] == "too_long":
        return f"the list is too long. Give at most {error['ctx']['max_length']:,}"
    if error["type"] == "less_than_equal":
        return _over_limit(value, error["ctx"]["le"])
    if error["type"] == "model_type":
        return f"expected a table of settings, not {value!r}"
    if error["type"] == "float_parsing" and "," in str(value):
        return f"{value!r} is ambiguous. Use a decimal point and no comma, as in 0.5"
    return f"{_shown(value)} is not allowed. {error['msg'].replace('Input should', 'It must')}"
