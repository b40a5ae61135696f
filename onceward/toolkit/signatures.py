"""A tool's parameters: the schema that the model sees, and the check of what it sends."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Context, Decimal
from itertools import islice
from types import SimpleNamespace
from typing import Annotated, Any, Protocol, get_args, get_type_hints

import docstring_parser
from pydantic import ConfigDict, Field, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json, to_jsonable_python

from onceward.core import sizes
from onceward.core.text import Json, clip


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


def _identity(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, Decimal):
        return str(value.normalize(Context(prec=len(value.as_tuple().digits), traps=[])))
    if isinstance(value, Mapping):
        return {str(key): _identity(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_identity, value), key=repr)
    if isinstance(value, list | tuple):
        return [_identity(item) for item in value]
    if hasattr(value, "get_secret_value"):
        return _identity(value.get_secret_value())
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)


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
    def __init__(self, function: Callable[..., Any], reconcile: Callable[..., Any] | None) -> None:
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
        self.schema = self._model.model_json_schema(schema_generator=_Untitled)
        del self.schema["title"]
        if reconcile:
            given = dict.fromkeys([*self._names.values(), *self._contexts[reconcile]])
            try:
                inspect.signature(reconcile).bind(**given)
            except TypeError as error:
                raise ValueError(f"reconcile must take the tool's parameters: {error}") from None

    def validate(self, raw: Json) -> Arguments:
        model = self._model.model_validate_json(to_json(raw), extra="forbid")
        value = SimpleNamespace(
            **{name: getattr(model, slot) for slot, name in self._names.items()}
        )
        shown = model.model_dump(mode="json", by_alias=True, warnings=False)
        return Arguments(value, shown, _identity(model.model_dump(by_alias=True, warnings=False)))

    def bind(
        self, function: Callable[..., Any], ctx: ToolContext, value: Any
    ) -> tuple[tuple[Any, ...], Json]:
        return (), vars(value) | dict.fromkeys(self._contexts[function], ctx)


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
        return Arguments(raw, raw, _identity(raw))

    def bind(
        self, function: Callable[..., Any], ctx: ToolContext, value: Any
    ) -> tuple[tuple[Any, ...], Json]:
        return (ctx, value), {}
