"""Records: the frozen dataclasses that travel as JSON. Those of a union differ in their `kind`."""

from dataclasses import MISSING, dataclass, fields
from functools import cache
from typing import Any, Generic, TypeVar, dataclass_transform

from pydantic import TypeAdapter

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
class Record:
    def __init_subclass__(cls, kw_only: bool = False) -> None:
        dataclass(cls, frozen=True, kw_only=kw_only)


def dump(value: Any) -> Any:
    """Defaults are left out, because a history keeps every byte."""
    if isinstance(value, Record):
        record: Any = type(value)
        defaults = _defaults(record)
        return {name: dump(item) for name, item in vars(value).items() if item != defaults[name]}
    return [dump(item) for item in value] if isinstance(value, tuple) else value


@cache
def _defaults(record: Any) -> dict[str, Any]:
    return {item.name: MISSING if item.name == "kind" else item.default for item in fields(record)}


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
