"""What a validated value is shown as, and known by.

Both are read from the value itself, because a serialiser may hide or change any part of it.
Identities are a stored format: a change to them refuses the calls of runs in flight.
"""

import copy
import dataclasses
import inspect
import re
from base64 import urlsafe_b64encode
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from contextvars import ContextVar
from datetime import date, time, timedelta
from decimal import Context, Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property, lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin, get_type_hints
from uuid import UUID

from pydantic import AnyUrl, BaseModel, ImportString, RootModel, Secret, TypeAdapter
from pydantic_core import MISSING, SchemaSerializer, SchemaValidator, to_json, to_jsonable_python
from typing_extensions import is_typeddict

from onceward.core.text import Json

Pair = tuple[Any, Any]  # What is shown, and the identity.

MASK = "**********"
_PLAIN = frozenset({str, int, bool, type(None)})
_RECORDS = ("model", "dataclass", "typed-dict")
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


class Place:
    """What pydantic's core schema says of one position: aliases, settings and serialisers."""

    def __init__(self, schemas: Iterable[Any], config: Json, outer: "Place | None" = None) -> None:
        self.config = config
        self.definitions: Json = outer.definitions if outer else {}
        self._known: dict[tuple[int, ...], Place] = outer._known if outer else {}
        self.nodes: list[Json] = []
        self.union: Json = {}  # The whole schema of a place where the type depends on the input.
        for schema in schemas:
            self._unwrap(schema)
            if not self.union and any(map(_is_ambiguous, self.nodes)):
                self.union = schema
        self.records = [Record(node, self) for node in self.nodes if node["type"] in _RECORDS]
        self._codecs: dict[int, tuple[SchemaSerializer, SchemaValidator]] = {}

    def _unwrap(self, node: Any) -> None:
        node = node[0] if isinstance(node, tuple) else node  # A choice with a label.
        if not node or any(node is seen for seen in self.nodes):
            return
        self.nodes.append(node)
        self.definitions |= {item["ref"]: item for item in node.get("definitions", ())}
        if node["type"] not in _RECORDS:
            choices = node.get("choices", ())
            for inner in (
                *(node.get(key) for key in ("schema", "json_schema", "lax_schema")),
                *(choices.values() if isinstance(choices, dict) else choices),
                *node.get("steps", ()),
                self.definitions.get(node.get("schema_ref", "")),
            ):
                self._unwrap(inner)
        if node["type"] == "function-plain":  # A PlainValidator keeps the type's schema here.
            self._unwrap(node.get("serialization", {}).get("schema"))

    def inner(self, schemas: list[Any], config: Json) -> "Place":
        key = (id(config), *map(id, schemas))  # Or a recursive type would have ever more places.
        if key not in self._known:
            self._known[key] = Place(schemas, config, self)
        return self._known[key]

    def _under(self, key: str) -> "Place":
        found = [node[key] for node in self.nodes if isinstance(node.get(key), dict)]
        return self.inner(found, self.config)

    @cached_property
    def keys(self) -> "Place":
        return self._under("keys_schema")

    @cached_property
    def values(self) -> "Place":
        return self._under("values_schema")

    @cached_property
    def items(self) -> "Place":
        return self._under("items_schema")

    @cached_property
    def positions(self) -> list["Place"]:
        """Of a tuple. The last one repeats."""
        rows = [node.get("items_schema") for node in self.nodes if node["type"] == "tuple"]
        named = [node["fields"] for node in self.nodes if node["type"] == "named-tuple"]
        rows += [[field["schema"] for field in fields] for fields in named]
        return [
            self.inner([row[min(index, len(row) - 1)] for row in rows if row], self.config)
            for index in range(max((len(row or ()) for row in rows), default=0))
        ] or [self.items]

    def codec(self, node: Json) -> tuple[SchemaSerializer, SchemaValidator]:
        """For `{"value": ...}`, because a field serialiser works only on a field."""
        if id(node) not in self._codecs:
            field = {"type": "typed-dict-field", "schema": _without(node, "ref")}
            box = {"type": "typed-dict", "fields": {"value": field}, "config": self.config}
            schema: Any = {"type": "definitions", "schema": box}
            schema["definitions"] = list(self.definitions.values())
            self._codecs[id(node)] = SchemaSerializer(schema), SchemaValidator(schema)
        return self._codecs[id(node)]

    def read_back(self, node: Json, shown: Any) -> Any:
        return self.codec(node)[1].validate_json(to_json({"value": shown}))["value"]


def _is_ambiguous(node: Json) -> bool:
    return node["type"] == "union" or callable(node.get("discriminator"))


def _without(mapping: Mapping[str, Any], *keys: str) -> Json:
    return {key: item for key, item in mapping.items() if key not in keys}


class Record:
    """The fields of a model, a dataclass or a TypedDict."""

    def __init__(self, node: Json, place: Place) -> None:
        self.node, self.place = node, place
        self.cls = dict if node["type"] == "typed-dict" else node["cls"]
        self.config = node.get("config", place.config)

    @cached_property
    def fields(self) -> dict[str, tuple[str, Place]]:
        """By name: the key under which it is shown, and its place."""
        if self.node.get("root_model"):
            return {"root": ("root", self.place.inner([self.node["schema"]], self.config))}
        fields = self._body.get("fields", {})
        named = fields if isinstance(fields, dict) else {item["name"]: item for item in fields}
        found = {name: (f.get("serialization_alias"), f["schema"]) for name, f in named.items()}
        for item in self._body.get("computed_fields", ()):
            found[item["property_name"]] = item.get("alias"), item["return_schema"]
        distinct = len({alias or name for name, (alias, _) in found.items()}) == len(found)
        return {
            name: (alias if alias and distinct else name, self.place.inner([schema], self.config))
            for name, (alias, schema) in found.items()
        }

    @cached_property
    def computed(self) -> list[str]:
        return [item["property_name"] for item in self._body.get("computed_fields", ())]

    @cached_property
    def _body(self) -> Json:
        node = self.node
        while node["type"] not in ("model-fields", "dataclass-args", "typed-dict"):
            if not (node := node.get("schema", {})):
                break
        return node

    def fits(self, value: Mapping[Any, Any]) -> bool:
        fields = self._body["fields"]
        return value.keys() <= fields.keys() and all(
            name in value for name, field in fields.items() if field.get("required", True)
        )


ANYWHERE = Place([], {})


@lru_cache(maxsize=512)
def _adapter(cls: type) -> TypeAdapter[Any]:
    return TypeAdapter(cls)


@lru_cache(maxsize=512)
def _own_place(cls: type) -> Place:
    try:
        return Place([_adapter(cls).core_schema], {})
    except Exception:  # Pydantic has no schema for it.
        return ANYWHERE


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
    own = _own_place(cls).records or [Record({"type": "dataclass", "cls": cls}, ANYWHERE)]
    shown, identity = _record(value, own[0], exact)
    if any(isinstance(value, record.cls) for record in place.records):
        identity = {f"<{cls.__name__}>": identity}  # Two subclasses may have the same fields.
    return shown, identity


def _record(value: Any, record: Record, exact: bool) -> Pair:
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


def _fields(fields: Mapping[str, Any], record: Record, exact: bool, into: Pair) -> Pair:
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
    return _without(getattr(value, "__dict__", {}), *fields)


def _hidden_input(value: Any, fields: Json) -> Json:
    """Attributes that the fields do not account for, as when a validator moves input there."""
    state = {k: v for k, v in _other_state(value, fields).items() if id(v) not in _parents.get()}

    def rebuilt() -> Json:
        given = copy.deepcopy(fields["root"] if isinstance(value, RootModel) else fields)
        cls: type = type(value)
        return _other_state(
            _adapter(cls).validate_python(given, strict=False, by_name=True), fields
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
    for where in (place, _own_place(cls)):
        for node in (node for node in where.nodes if "serialization" in node):
            with suppress(Exception):
                dump = where.codec(node)[0].to_python
                shown = dump({"value": value}, mode="json", by_alias=True, warnings=False)["value"]
                again = where.read_back(node, shown)
                if type(again) is cls and again == value:
                    plain = dump({"value": value}, by_alias=True, warnings=False)["value"]
                    return shown, present(shown if type(plain) is cls else plain, exact=exact)[1]
    raise Unshowable(f"{cls.__name__} has no serialisation that validates back to an equal value")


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
        and _presenter(part) is _opaque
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
