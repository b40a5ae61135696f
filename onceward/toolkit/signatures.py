"""A tool's parameters: the schema that the model sees, and the check of what it sends."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from types import SimpleNamespace
from typing import Annotated, Any, Protocol, get_args, get_type_hints

import docstring_parser
from pydantic import ConfigDict, Field, TypeAdapter, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import MISSING, to_json

from onceward.core import sizes
from onceward.core.text import Json, clip, explain
from onceward.toolkit.iterators import rewound
from onceward.toolkit.places import Place
from onceward.toolkit.showable import check_showable, needs_generator
from onceward.toolkit.shown import Replay, Unshowable, present

_UNSHOWABLE = "cannot be shown to an approver"


@dataclass(frozen=True)
class ToolContext:
    """Given to a tool parameter of this type. The model never sees it."""

    idempotency_key: str = ""
    attempt: int = 1
    user: str | None = None
    context: Json = field(default_factory=dict)
    conversation: str = ""
    max_result_bytes: int = sizes.RESULT  # A larger result reaches the model as a preview.


@dataclass(frozen=True)
class Arguments:
    value: Any  # What the handler and the approval predicate get.
    shown: Json  # What approvers, histories and logs get.
    identity: Any  # The same however the model spelled it.


class Signature(Protocol):
    schema: Json

    def validate(self, raw: Json) -> Arguments:
        """Raises ValueError."""

    def bind(
        self, function: Callable[..., Any], ctx: ToolContext, value: Any
    ) -> tuple[tuple[Any, ...], Json]:
        """The arguments with which to call the handler, or its `reconcile` function."""


class _Untitled(GenerateJsonSchema):
    """Titles repeat the names, and every token is paid for at every step."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    target: Any = getattr(function, "func", function)  # Looks through functools.partial.
    return get_type_hints(
        target if inspect.isroutine(target) else target.__call__, include_extras=True
    )


def _context_parameters(function: Callable[..., Any]) -> list[str]:
    hints = _hints(function)
    return [
        name
        for name in inspect.signature(function).parameters
        if ToolContext in (hints.get(name), *get_args(hints.get(name)))
        or (name == "ctx" and name not in hints)
    ]


class FunctionSignature:
    def __init__(
        self,
        function: Callable[..., Any],
        reconcile: Callable[..., Any] | None,
        may_ask: bool = True,
    ) -> None:
        self._may_ask = may_ask
        doc = docstring_parser.parse(inspect.getdoc(getattr(function, "func", function)) or "")
        self.description = (doc.description or "").strip()
        described = {item.arg_name: item.description for item in doc.params}
        hints = _hints(function)
        self._contexts = {f: _context_parameters(f) for f in (function, reconcile) if f}
        # Fields go by alias, so that a parameter may be called `schema`, `copy` or `_id`.
        self._names: dict[str, str] = {}
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            if name in self._contexts[function]:
                continue
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise ValueError(f"its parameter {name} cannot be passed by name")
            if name not in hints:
                raise ValueError(f"its parameter {name} has no type annotation")
            about: Json = {"description": described[name]} if described.get(name) else {}
            default = ... if parameter.default is parameter.empty else parameter.default
            slot = f"field{len(fields)}"
            fields[slot] = (Annotated[hints[name], Field(alias=name, **about)], default)
            self._names[slot] = name
        config = ConfigDict(extra="forbid", allow_inf_nan=False)
        self._model = create_model("arguments", __config__=config, **fields)
        self._generators = [name for name in self._names.values() if needs_generator(hints[name])]
        self._parameters = self._lay_out(hints)
        self.schema = self._model.model_json_schema(schema_generator=_Untitled)
        del self.schema["title"]
        if reconcile:
            given = dict.fromkeys([*self._names.values(), *self._contexts[reconcile]])
            try:
                inspect.signature(reconcile).bind(**given)
            except TypeError as error:
                raise ValueError(f"reconcile must take the tool's parameters: {error}") from None

    def _lay_out(self, hints: Json) -> list[tuple[str, str, Place]]:
        """For each parameter: its slot, its key among the arguments, and its place."""
        [record] = Place([TypeAdapter(self._model).core_schema], {}).records
        parameters = []
        for slot, name in self._names.items():
            place = record.fields[slot][1]
            if self._may_ask:
                try:
                    check_showable(hints[name], place)
                except Unshowable as error:
                    raise ValueError(f"its parameter {name} {_UNSHOWABLE}: {error}") from None
            parameters.append((slot, self._model.model_fields[slot].alias or name, place))
        if len({key for _, key, _ in parameters}) < len(parameters):
            raise ValueError("two of its parameters have the same alias")
        return parameters

    def validate(self, raw: Json) -> Arguments:
        model = self._model.model_validate_json(to_json(raw), extra="forbid")
        values, shown, identity = {}, {}, {}
        for slot, key, place in self._parameters:
            value = getattr(model, slot)
            try:
                try:
                    if value is not MISSING:
                        shown[key], identity[key] = present(value, place)
                except Unshowable:  # An iterator may be the cause, or be hidden behind it.
                    value = rewound(
                        value, Replay if self._names[slot] in self._generators else list
                    )
                    shown[key], identity[key] = present(value, place)
            except Unshowable as error:
                if self._may_ask:
                    raise ValueError(f"{key} {_UNSHOWABLE}: {error}") from None
                if key in raw:  # Only logs show it, and what was sent may hold a secret.
                    shown[key], identity[key] = f"<{type(value).__name__}>", raw[key]
            except ValueError as error:
                raise ValueError(f"{key}: {explain(error)}") from None
            values[self._names[slot]] = value
        # A computed field may have read from a generator.
        return Arguments(SimpleNamespace(**self._fresh(values)), shown, identity)

    def _fresh(self, values: Json) -> Json:
        return values | {name: rewound(values[name]) for name in self._generators}

    def bind(
        self, function: Callable[..., Any], ctx: ToolContext, value: Any
    ) -> tuple[tuple[Any, ...], Json]:
        return (), self._fresh(vars(value)) | dict.fromkeys(self._contexts[function], ctx)


class SchemaSignature:
    # With one of these, the schema itself says what becomes of other fields.
    _OPEN = frozenset(
        {"additionalProperties", "patternProperties", "unevaluatedProperties", "$ref", "if"}
        | {"allOf", "anyOf", "oneOf", "dependentSchemas", "dependencies"}
    )

    def __init__(self, schema: Json) -> None:
        import jsonschema
        import referencing

        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            raise ValueError("its parameters must be a JSON Schema of type object")
        self.schema = schema if "type" in schema else {"type": "object", **schema}
        validator = jsonschema.validators.validator_for(schema)
        try:
            validator.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ValueError(f"its parameters are not a JSON Schema: {error.message}") from None
        if schema.get("properties") and not self._OPEN & schema.keys():
            declared = dict.fromkeys(schema.get("required", []), True) | schema["properties"]
            schema = {**schema, "properties": declared, "additionalProperties": False}
        # An empty registry, or a `$ref` to a URL would be fetched.
        self._validator = validator(schema, registry=referencing.Registry())

    def validate(self, raw: Json) -> Arguments:
        problems = [
            f"{'.'.join(map(str, error.absolute_path))}: {clip(error.message, 200)}"
            for error in islice(self._validator.iter_errors(raw), 5)
        ]
        if problems:
            raise ValueError("; ".join(problem.removeprefix(": ") for problem in problems))
        return Arguments(raw, raw, present(raw)[1])

    def bind(
        self, function: Callable[..., Any], ctx: ToolContext, value: Any
    ) -> tuple[tuple[Any, ...], Json]:
        return (ctx, value), {}
