"""Naming code in settings: a built-in's name, `package.module:name`, or the object itself."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from pydantic import PlainSerializer, PlainValidator

from growrl.errors import GrowrlError, NothingToDoError, PluginError, suggest
from growrl.files import search_working_folder
from growrl.options import clean_key

# A built-in is a plug-in that growrl ships. Each has one line here, and a file of its own.
BUILT_IN = {
    "step": {
        "dendrites": "growrl.tracking.steps.dendrites:Dendrites",
        "widen": "growrl.tracking.steps.widen:Widen",
        "deepen": "growrl.tracking.steps.deepen:Deepen",
        "grow": "growrl.tracking.steps.grow:Grow",
        "sham": "growrl.tracking.steps.sham:Sham",
        "prune": "growrl.tracking.steps.prune:Prune",
        "trim": "growrl.tracking.steps.trim:Trim",
        "sparsify": "growrl.tracking.steps.sparsify:Sparsify",
        "rewire": "growrl.tracking.steps.rewire:Rewire",
        "recycle": "growrl.tracking.steps.recycle:Recycle",
        "distill": "growrl.tracking.steps.distill:Distill",
        "thin": "growrl.tracking.steps.thin:Thin",
    },
    "criterion": {
        "magnitude": "growrl.surgery.operations.criteria.magnitude:magnitude",
        "taylor": "growrl.surgery.operations.criteria.taylor:taylor",
        "activation": "growrl.surgery.operations.criteria.activation:activation",
        "random": "growrl.surgery.operations.criteria.random:random",
    },
    "trigger": {
        "plateau": "growrl.tracking.triggers.plateau:Plateau",
        "fixed": "growrl.tracking.triggers.fixed:Fixed",
        "never": "growrl.tracking.triggers.never:Never",
    },
    "dendrite": {
        "additive": "growrl.surgery.analysis.layers:Dendrite",
        "sparse": "growrl.surgery.analysis.dendrites.sparse:SparseDendrite",
        "gating": "growrl.surgery.analysis.dendrites.gating:GatingDendrite",
    },
}


def name_of(code: Any) -> str:
    """How settings files name `code`. What cannot be imported by name has a `<` in it."""
    if isinstance(code, str):
        return code
    if not hasattr(code, "__qualname__") or hasattr(code, "__self__"):
        return f"{type(code).__module__}:<{type(code).__qualname__} object>"
    name = f"{code.__module__}:{code.__qualname__}"
    built_in = {path: short for table in BUILT_IN.values() for short, path in table.items()}
    return built_in.get(name, name)


def check_name(kind: str, given: Any) -> Any:
    """`given` with a clean spelling, if it is callable or could name a `kind`. Imports nothing."""
    built_in = BUILT_IN.get(kind, {})
    if callable(given):
        return given
    name = str(given).strip()
    if clean_key(name) in built_in:
        return clean_key(name)
    if re.search(r":.*<", name):
        raise GrowrlError(
            f"The {kind} {name} was given as an object that cannot be imported by its name. "
            "Pass it again from Python, or define it at the top level of a module."
        )
    if not re.fullmatch(r"\w+(\.\w+)*(?<!\.py):\w+(\.\w+)*", name):
        hint = f"{suggest(name, built_in)} " if built_in else ""
        raise GrowrlError(
            f"Unknown {kind} {name!r}. {hint}Name your own as package.module:name, as in "
            "ideas:mine for `mine` in the working folder's ideas.py."
        )
    return name


def find(kind: str, given: Any) -> Any:
    """The function or class that `given` names, or `given` if it is one already."""
    name = check_name(kind, given)
    if callable(name):
        return name
    module_name, _, attribute = BUILT_IN.get(kind, {}).get(name, name).partition(":")
    if ":" in name:
        search_working_folder()
    try:
        module = import_module(module_name)
    except ImportError as error:
        raise GrowrlError(
            f"Cannot import {module_name!r} ({error}). Install it, or run from its folder."
        ) from None
    except Exception as error:
        raise PluginError(f"{kind} {name}", f"could not be imported ({error!r})") from error
    found: Any = module
    for key in attribute.split("."):
        found = getattr(found, key, None)
    if not callable(found):
        names = [key for key, value in vars(module).items() if callable(value)]
        raise GrowrlError(f"Unknown {kind} {name!r}. {suggest(attribute, names)}")
    return found


def choices(kind: str) -> str:
    """What a setting may name, for its help."""
    return f"{', '.join(BUILT_IN[kind])} or module:name"


def label(code: Any) -> str:
    """The name of `code` without its module, for logs."""
    return re.split("[:.]", name_of(code))[-1]


def plugin_setting(kind: str) -> tuple[PlainValidator, PlainSerializer]:
    """The annotations of a setting that names code. An object stays one until it is saved."""
    return PlainValidator(partial(check_name, kind)), PlainSerializer(name_of, when_used="json")


def with_objects(saved: Any, given: Any) -> Any:
    """The `saved` settings, with each object in the settings `given` in place of its name."""
    objects = {name_of(leaf): leaf for leaf in leaves(given) if callable(leaf)}

    def restore(node: Any) -> Any:
        if isinstance(node, Mapping):
            return {key: restore(value) for key, value in node.items()}
        if isinstance(node, list):
            return [restore(item) for item in node]
        return objects.get(node, node) if isinstance(node, str) else node

    return restore(saved)


def leaves(node: Any) -> Iterator[Any]:
    """Every single value in settings, however deeply it is nested."""
    node = node.model_dump() if hasattr(type(node), "model_dump") else node
    if isinstance(node, Mapping | list | tuple):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from leaves(child)
    else:
        yield node


def fault(kind: str, code: Any, what: str) -> PluginError:
    """The error for a plug-in that has done `what`, as in "gave NaN"."""
    return PluginError(f"{kind} {name_of(code)}", what)


@contextmanager
def running(kind: str, code: Any) -> Iterator[None]:
    """Name a user's `code` in whatever it raises. The built-ins word their own errors."""
    try:
        yield
    except (PluginError, NothingToDoError):
        raise
    except Exception as error:
        if name_of(code) in BUILT_IN.get(kind, ()):
            raise
        cause = str(error).partition("\n")[0].rstrip(".")
        raise fault(kind, code, f"raised {type(error).__name__}: {cause}") from error
