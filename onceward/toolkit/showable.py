"""Judging by its annotation whether a parameter can be shown to an approver."""

import dataclasses
import inspect
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ImportString
from typing_extensions import is_typeddict

from onceward.toolkit.places import Place
from onceward.toolkit.shown import Unshowable, is_opaque


def check_showable(hint: Any, place: Place) -> None:
    """Raises Unshowable for a type of which no value could be shown."""
    serialised = _has_custom_serialiser([place.nodes, place.definitions])
    for part in _parts(hint, []):
        if part is ImportString or type(part) is ImportString:
            raise Unshowable("an ImportString stands for an object that its name does not show")
        if (part is Callable or part is type) and not serialised:
            raise Unshowable("a callable has no serialiser")
        if _is_custom(part):
            if part.__eq__ is object.__eq__:
                raise Unshowable(f"{part.__name__} has no __eq__ to check its serialisation with")
            if not serialised:
                raise Unshowable(f"{part.__name__} has no serialiser")


def needs_generator(hint: Any) -> bool:
    """Whether a list in the place of an iterator would break the annotation."""
    return any(part is Generator or part is Iterator for part in _parts(hint, []))


def _is_custom(part: Any) -> bool:
    """Not so a marker such as EmailStr, which has no instances and so no `__init__`."""
    return (
        isinstance(part, type)
        and is_opaque(part)
        and inspect.isfunction(inspect.getattr_static(part, "__init__"))
        and not (inspect.isabstract(part) or _is_pydantic(part))
    )


def _is_pydantic(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("pydantic.")


def _has_custom_serialiser(node: Any) -> bool:
    if isinstance(node, dict):
        own = node.get("serialization")
        if isinstance(own, dict) and not _is_pydantic(own.get("function")):
            return True
        node = list(node.values())
    return isinstance(node, list | tuple) and any(map(_has_custom_serialiser, node))


def _parts(hint: Any, seen: list[Any]) -> Iterator[Any]:
    """The types that an annotation mentions, at any depth."""
    if any(hint is other for other in seen):
        return
    seen.append(hint)
    yield (origin := get_origin(hint) or hint)
    inner = [] if origin is Literal else [*get_args(hint), getattr(origin, "__value__", None)]
    if origin is Annotated:
        inner = [*(item for item in inner if type(item) is ImportString), inner[0]]
    elif isinstance(origin, type) and issubclass(origin, BaseModel):
        inner += [field.rebuild_annotation() for field in origin.model_fields.values()]
    elif dataclasses.is_dataclass(origin) or is_typeddict(origin) or hasattr(origin, "_fields"):
        with suppress(NameError):  # Then it is checked at each call only.
            inner += get_type_hints(origin, include_extras=True).values()
    for item in inner if origin is not ClassVar else ():
        yield from _parts(item, seen)
