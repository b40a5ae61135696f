"""The tools that the golden data was written for. Add to them, but change none."""

import asyncio
import enum
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, NotRequired
from uuid import UUID

from pydantic import AfterValidator, BaseModel, Field, HttpUrl, SecretStr
from temporalio.common import RetryPolicy
from typing_extensions import TypedDict

from onceward import Agent, RetryableError, Tool, ToolContext, ToolError, tool


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Priority(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Address(BaseModel):
    street: str
    post_code: str = Field("00000", alias="postCode")


class Line(BaseModel):
    sku: str
    quantity: int = 1
    price: Decimal = Decimal("9.90")


class Order(BaseModel):
    order_id: UUID = Field(alias="orderId")
    ship_to: Address = Field(alias="shipTo")
    lines: list[Line] = []
    due: date | None = None
    colour: Colour = Colour.RED


class Login(BaseModel):
    user: str
    password: SecretStr


class Card(BaseModel):
    kind: Literal["card"]
    last4: str


class Transfer(BaseModel):
    kind: Literal["transfer"]
    iban: str


@dataclass
class Point:
    x: float
    y: float = 0
    tags: list[str] = field(default_factory=list)


class Filter(TypedDict):
    name: str
    since: NotRequired[datetime]


class Pair(NamedTuple):
    left: int
    right: str


TYPES = {
    "str": str,
    "int": int,
    "bool": bool,
    "float": float,
    "decimal": Decimal,
    "date": date,
    "time": time,
    "datetime": datetime,
    "timedelta": timedelta,
    "uuid": UUID,
    "enum": Colour,
    "int_enum": Priority,
    "literal": Literal["a", "b", 3],
    "list": list[float],
    "set": set[int],
    "set_of_str": frozenset[str],
    "tuple": tuple[int, str, Decimal],
    "named_tuple": Pair,
    "dict": dict[str, Any],
    "dict_by_int": dict[int, Decimal],
    "dict_by_date": dict[date, int],
    "dict_by_enum": dict[Colour, int],
    "bytes": bytes,
    "path": PurePosixPath,
    "url": HttpUrl,
    "model": Order,
    "models": list[Line],
    "tagged_union": Annotated[Card | Transfer, Field(discriminator="kind")],
    "dataclass": Point,
    "typed_dict": Filter,
    "secret": SecretStr,
    "nested_secret": Login,
    "optional": int | None,
    "union": int | str,
    "any": Any,
    "validated": Annotated[str, AfterValidator(lambda text: f"+44{text}")],
}


def taking(name, annotation):
    def function(value: annotation) -> None: ...

    return tool(name=name)(function)


@tool
def defaults(
    ctx: ToolContext,
    to: str,
    amount: Decimal = Decimal("1.50"),
    rate: float = 1,
    note: str | None = None,
    colour: Colour = Colour.GREEN,
    wait: timedelta = timedelta(minutes=5),
    tags: tuple[str, ...] = (),
) -> None: ...


@tool
def awkward_names(schema: str, copy: int, _id: str = "x") -> None: ...


@tool
def no_parameters() -> None: ...


def from_schema(name, parameters):
    return Tool.from_schema(name=name, parameters=parameters, handler=lambda ctx, arguments: None)


PROPERTIES = {
    "amount": {"type": "number"},
    "currency": {"type": "string", "default": "EUR"},
    "lines": {"type": "array", "items": {"type": "object"}},
}
SIGNATURES = {
    item.name: item
    for item in [
        *(taking(name, annotation) for name, annotation in TYPES.items()),
        defaults,
        awkward_names,
        no_parameters,
        from_schema("schema", {"properties": PROPERTIES, "required": ["amount"]}),
        from_schema("open_schema", {"type": "object"}),
    ]
}


async def act(ctx: ToolContext, how: str) -> str:
    if how == "hang":
        await asyncio.sleep(60)
    errors = {"refuse": ToolError("no"), "busy": RetryableError("busy"), "lose": OSError("lost")}
    if how in errors:
        raise errors[how]
    return "x" * 30_000 if how == "long" else f"{how} for {ctx.user}, key {ctx.idempotency_key}"


async def find(how: str) -> str | None:
    return {"lose": "found", "hang": None}[how]


UNASKED = {"approval": False, "retry": RetryPolicy(maximum_attempts=1)}
TOOLS = [
    tool(name="look", effect="read", untrusted=True)(act),
    tool(name="mail", **UNASKED)(act),
    tool(name="pay", effect="idempotent", **UNASKED)(act),
    tool(name="ticket", reconcile=find, timeout=2, **UNASKED)(act),
    tool(name="gated", version=2)(act),
]


def agent(model, notify):
    helper = Agent("helper", tools=TOOLS, model=model)
    tools = [*TOOLS, helper.as_tool()]
    return Agent("a", tools=tools, model=model, notify=notify, guard_untrusted=False)
