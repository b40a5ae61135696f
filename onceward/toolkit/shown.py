"""What a validated value is shown as, and known by.

Both are read from the value itself, because a serialiser may hide or change any part of it.
Identities are a stored format: a change to them refuses the calls of runs in flight.
"""

import copy
import dataclasses
import re
from base64 import urlsafe_b64encode
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from contextvars import ContextVar
from datetime import date, time, timedelta
from decimal import Context, Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, BaseModel, RootModel, Secret
from pydantic_core import MISSING, to_json, to_jsonable_python

from onceward.core.text import Json
from onceward.toolkit.places import ANYWHERE, Fields, Place, adapter_for, own_place, without

Pair = tuple[Any, Any]  # What is shown, and the identity.

MASK = "**********"
_PLAIN = frozenset({str, int, bool, type(None)})
_TEXTUAL = (UUID, AnyUrl, PurePath, IPv4Address, IPv6Address, IPv4Network, IPv6Network)
_NUMBERS = (int, float, complex, Decimal, Fraction)
LEAVES = (str, bytes, bytearray, Enum, date, time, timedelta, *_NUMBERS, *_TEXTUAL)
_parents: ContextVar[tuple[int, ...]] = ContextVar("parents", default=())


class Unshowable(ValueError):
    """The approver would not see what the function gets."""


class Replay(Generator[Any, Any, None]):
    """A generator that can be shown, because it keeps its items."""

    def __init__(self, items: list[Any]) -> None:
        self.items, self._rest = items, deque(items)

    def send(self, value: Any) -> Any:
        if not self._rest:
            raise StopIteration
        return self._rest.popleft()

    def throw(self, *error: Any) -> Any:
        self._rest.clear()
        return super().throw(*error)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Replay) and self.items == other.items

    def __hash__(self) -> int:
        return len(self.items)


def stored(value: Any) -> Json:
    """The fields of a model or a dataclass, and a model's extras."""
    cls: type = type(value)
    if not hasattr(cls, "__pydantic_extra__"):
        return {name: getattr(value, name, MISSING) for name in _field_names(cls)}
    state, extra = vars(value), value.__pydantic_extra__
    fields = {name: state[name] for name in _field_names(cls) if name in state}
    if extra and not fields.keys().isdisjoint(extra):
        raise Unshowable("an extra field has the name of a declared one")
    return fields | extra if extra else fields


@lru_cache(maxsize=512)
def _field_names(cls: Any) -> tuple[str, ...]:
    if issubclass(cls, BaseModel):
        return tuple(cls.model_fields)
    return tuple(field.name for field in dataclasses.fields(cls))


def present(value: Any, place: Place = ANYWHERE, exact: bool = False) -> Pair:
    """Raises Unshowable. With `exact`, 1.0 and 1 have different identities."""
    cls: type = type(value)
    if cls in _PLAIN:
        return value, value
    shown, identity = _presenter(cls)(value, place, exact)
    if place.union and cls not in (float, list) and _has_twin(cls, shown, identity, place, exact):
        name = cls.__name__
        return {name: shown} if isinstance(shown, dict) else shown, {f"<{name}>": identity}
    return shown, identity


def _has_twin(cls: type, shown: Any, identity: Any, place: Place, exact: bool) -> bool:
    """Whether another member of the union looks the same, as Decimal(1) and "1" do."""
    with suppress(Exception):
        twin = place.read_back(place.union, shown)
        other: type = type(twin)
        if other is not cls:
            return bool(_presenter(other)(twin, place, exact)[1] == identity)
    return False


@lru_cache(maxsize=512)
def _presenter(cls: type) -> Callable[[Any, Place, bool], Pair]:
    if hasattr(cls, "get_secret_value"):
        return _secret
    if cls is float:
        return _float
    if cls is type(None) or issubclass(cls, LEAVES):
        return _leaf
    if issubclass(cls, BaseModel) or dataclasses.is_dataclass(cls):
        return _instance
    if issubclass(cls, Mapping):
        return _mapping
    if issubclass(cls, Set):
        return _set
    return _sequence if issubclass(cls, Sequence | Iterator) else _opaque


def _float(value: float, place: Place, exact: bool) -> Pair:
    return value, int(value) if value.is_integer() and not exact else value


def _leaf(value: Any, place: Place, exact: bool) -> Pair:
    if isinstance(value, (bytes, bytearray)):
        encoded = urlsafe_b64encode(value).decode()
        if (mode := place.config.get("ser_json_bytes", "utf8")) != "utf8":
            return to_jsonable_python(value, bytes_mode=mode), encoded
        try:
            return value.decode(), encoded
        except UnicodeDecodeError:
            return {"base64": encoded}, encoded
    shown = (
        str(value)
        if type(value) is Decimal or isinstance(value, PurePath)
        else to_jsonable_python(value)
    )
    if isinstance(value, (str, int)):
        return shown, value
    if isinstance(value, float):
        return shown, _float(value, place, exact)[1]
    if isinstance(value, Decimal) and not exact:
        return shown, str(value.normalize(Context(prec=len(value.as_tuple().digits), traps=[])))
    if isinstance(value, timedelta) and place.config.get("ser_json_timedelta") == "float":
        return value.total_seconds(), shown
    return shown, shown


def _secret(value: Any, place: Place, exact: bool) -> Pair:
    inner = value.get_secret_value()
    cls: type = type(inner)
    identity = present(inner, place, exact or _presenter(cls) is _instance)[1]
    return str(value) if isinstance(value, Secret) else MASK if inner else "", identity


def _sequence(value: Any, place: Place, exact: bool) -> Pair:
    if isinstance(value, Replay):
        value = value.items
    elif isinstance(value, Iterator):
        raise Unshowable("it holds an iterator that cannot be read in advance")
    if _PLAIN.issuperset(map(type, value)):
        return list(value), list(value)
    exact = exact or isinstance(value, deque)  # As identities were first stored.
    if isinstance(value, tuple):
        places, last = place.positions, len(place.positions) - 1
        pairs = [present(item, places[min(at, last)], exact) for at, item in enumerate(value)]
    else:
        pairs = [present(item, place.items, exact) for item in value]
    return [shown for shown, _ in pairs], [identity for _, identity in pairs]


def _set(value: Set[Any], place: Place, exact: bool) -> Pair:
    shown, identity = _sequence(value, place, exact)
    if not {int, float}.issuperset(map(type, value)):  # Other hashes differ between processes.
        shown.sort(key=repr)
    return shown, sorted(identity, key=repr)


def _mapping(value: Mapping[Any, Any], place: Place, exact: bool) -> Pair:
    for record in place.records:
        if record.cls is dict and record.fits(value):
            return _fields(value, record, exact, ({}, {}))
    shown, identity, values = {}, {}, place.values
    for key, item in value.items():
        shown_key, known_key = (key, key) if type(key) is str else _key(key, place.keys)
        if shown_key is None or shown_key in shown or known_key in identity:
            # A JSON object could not tell these keys apart.
            entries = [(present(k, place.keys), present(v, values)) for k, v in value.items()]
            known = sorted(([k[1], v[1]] for k, v in entries), key=repr)
            return [[k[0], v[0]] for k, v in entries], known
        shown[shown_key], identity[known_key] = present(item, values, exact)
    return shown, identity


def _key(key: Any, place: Place) -> Pair:
    shown, identity = present(key, place)
    if shown is None or isinstance(shown, list | dict):
        return None, None
    text = shown if isinstance(shown, str) else to_json(shown).decode()
    return text, str(key if isinstance(key, (*LEAVES, re.Pattern)) else identity)


def _instance(value: Any, place: Place, exact: bool) -> Pair:
    cls: type = type(value)
    for record in place.records:
        if record.cls is cls:
            return _record(value, record, exact)
    own = own_place(cls).records or [Fields({"type": "dataclass", "cls": cls}, ANYWHERE)]
    shown, identity = _record(value, own[0], exact)
    if any(isinstance(value, record.cls) for record in place.records):
        identity = {f"<{cls.__name__}>": identity}  # Two subclasses may have the same fields.
    return shown, identity


def _record(value: Any, record: Fields, exact: bool) -> Pair:
    fields = stored(value)
    hidden = _hidden_input(value, fields) if _other_state(value, fields) else {}
    if record.node.get("root_model") and not hidden:
        return present(value.root, record.fields["root"][1], exact)
    token = _parents.set((*_parents.get(), id(value)))
    try:
        pair = _fields(fields | hidden if hidden else fields, record, exact, ({}, {}))
    finally:
        _parents.reset(token)
    if record.computed:  # Only now, as they may read an iterator among the fields.
        computed = {name: getattr(value, name) for name in record.computed}
        computed |= {k: Replay(list(v)) for k, v in computed.items() if isinstance(v, Iterator)}
        return _fields(computed, record, exact, pair)
    return pair


def _fields(fields: Mapping[str, Any], record: Fields, exact: bool, into: Pair) -> Pair:
    shown, identity = into
    for name, item in fields.items():
        key, place = record.fields.get(name) or (name, ANYWHERE)
        if key in shown:
            raise Unshowable(f"two of its fields would be shown as {key}")
        if type(item) in _PLAIN:
            shown[key] = identity[key] = item
        elif item is not MISSING:
            shown[key], identity[key] = present(item, place, exact)
    return shown, identity


def _other_state(value: Any, fields: Json) -> Json:
    if hasattr(value, "__pydantic_private__"):
        return value.__pydantic_private__ or {}
    return without(getattr(value, "__dict__", {}), *fields)


def _hidden_input(value: Any, fields: Json) -> Json:
    """Attributes that the fields do not account for, as when a validator moves input there."""
    state = {k: v for k, v in _other_state(value, fields).items() if id(v) not in _parents.get()}

    def rebuilt() -> Json:
        given = copy.deepcopy(fields["root"] if isinstance(value, RootModel) else fields)
        cls: type = type(value)
        return _other_state(
            adapter_for(cls).validate_python(given, strict=False, by_name=True), fields
        )

    try:
        if not state or state == (first := rebuilt()):
            return {}
        second = rebuilt()  # What differs every time, such as a lock or a client, is no input.
        return {
            name: item
            for name, item in state.items()
            if item != first.get(name) == second.get(name)
        }
    except Exception:
        return state


def _opaque(value: Any, place: Place, exact: bool) -> Pair:
    """A class's own serialisation will do, if it validates back to an equal value."""
    cls: type = type(value)
    for where in (place, own_place(cls)):
        for node in (node for node in where.nodes if "serialization" in node):
            with suppress(Exception):
                dump = where.codec(node)[0].to_python
                shown = dump({"value": value}, mode="json", by_alias=True, warnings=False)["value"]
                again = where.read_back(node, shown)
                if type(again) is cls and again == value:
                    plain = dump({"value": value}, by_alias=True, warnings=False)["value"]
                    return shown, present(shown if type(plain) is cls else plain, exact=exact)[1]
    raise Unshowable(f"{cls.__name__} has no serialisation that validates back to an equal value")


def is_opaque(cls: type) -> bool:
    return _presenter(cls) is _opaque
