"""Records: the frozen dataclasses that travel as JSON. Those of a union differ in their `kind`."""

from dataclasses import MISSING, dataclass, fields
from typing import Any, Generic, TypeVar, dataclass_transform

from pydantic import TypeAdapter

T = TypeVar("T")
R = TypeVar("R", bound="Record")

_DEFAULTS: dict[type, dict[str, Any]] = {}


@dataclass_transform(frozen_default=True)
class Record:
    def __init_subclass__(cls, kw_only: bool = False) -> None:
        made: Any = dataclass(cls, frozen=True, kw_only=kw_only)
        _DEFAULTS[cls] = {f.name: MISSING if f.name == "kind" else f.default for f in fields(made)}


def dump(value: Any) -> Any:
    """Defaults are left out, because a history keeps every byte."""
    # The workflow sandbox makes `isinstance` slow, so hot paths ask for the type or the `kind`.
    if defaults := _DEFAULTS.get(type(value)):
        return {name: dump(item) for name, item in vars(value).items() if item != defaults[name]}
    return [dump(item) for item in value] if type(value) is tuple else value


def changed(record: R, **changes: Any) -> R:
    """`dataclasses.replace`, without building every field anew."""
    copy = object.__new__(type(record))
    vars(copy).update(vars(record), **changes)
    return copy


class Parser(Generic[T]):
    """Builds its validator on first use, which most commands never come to."""

    def __init__(self, shape: Any) -> None:
        self._shape = shape
        self._adapter: TypeAdapter[T] | None = None

    @property
    def adapter(self) -> TypeAdapter[T]:
        self._adapter = self._adapter or TypeAdapter(self._shape)
        return self._adapter

    def __call__(self, data: Any) -> T:
        """A field that this release does not know is an error: it must not be dropped."""
        return self.adapter.validate_python(data, extra="forbid")
