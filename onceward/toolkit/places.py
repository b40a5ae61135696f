"""Following pydantic's core schema beside a value, for its aliases, settings and serialisers."""

from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import SchemaSerializer, SchemaValidator, to_json

from onceward.core.text import Json

_RECORDS = ("model", "dataclass", "typed-dict")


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
        self.records = [Fields(node, self) for node in self.nodes if node["type"] in _RECORDS]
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
            field = {"type": "typed-dict-field", "schema": without(node, "ref")}
            box = {"type": "typed-dict", "fields": {"value": field}, "config": self.config}
            schema: Any = {"type": "definitions", "schema": box}
            schema["definitions"] = list(self.definitions.values())
            self._codecs[id(node)] = SchemaSerializer(schema), SchemaValidator(schema)
        return self._codecs[id(node)]

    def read_back(self, node: Json, shown: Any) -> Any:
        return self.codec(node)[1].validate_json(to_json({"value": shown}))["value"]


def _is_ambiguous(node: Json) -> bool:
    return node["type"] == "union" or callable(node.get("discriminator"))


def without(mapping: Mapping[str, Any], *keys: str) -> Json:
    return {key: item for key, item in mapping.items() if key not in keys}


class Fields:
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
def adapter_for(cls: type) -> TypeAdapter[Any]:
    return TypeAdapter(cls)


@lru_cache(maxsize=512)
def own_place(cls: type) -> Place:
    try:
        return Place([adapter_for(cls).core_schema], {})
    except Exception:  # Pydantic has no schema for it.
        return ANYWHERE
