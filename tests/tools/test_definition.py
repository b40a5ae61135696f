from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from onceward import Agent, Limits, Model, Tool, ToolContext, tool
from onceward.activities.planning import fingerprint
from onceward.core.errors import UsageError
from onceward.toolkit.toolbox import Toolbox


class Address(BaseModel):
    city: str


@tool
def ship(
    ctx: ToolContext,
    to: Address,
    schema: Literal["air", "sea"],
    weight: Annotated[Decimal, Field(gt=0, description="In kg.")],
    tags: frozenset[str] = frozenset(),
    _on: date | None = None,
) -> str:
    """Ship a parcel.

    Args:
        to: Where it goes.
    """
    return to.city


GOOD = {"to": {"city": "Oslo"}, "schema": "air", "weight": 2}


def test_schema_and_descriptions_come_from_the_function():
    properties = ship.parameters["properties"]
    assert (ship.description, ship.effect, ship.approval) == ("Ship a parcel.", "once", True)
    assert list(properties) == ["to", "schema", "weight", "tags", "_on"]
    assert properties["to"]["description"] == "Where it goes."
    assert properties["weight"]["description"] == "In kg."
    assert ship.parameters["required"] == ["to", "schema", "weight"]


@pytest.mark.parametrize(
    "change", [{"ctx": 1}, {"to": {"city": "a", "zip": 1}}, {"weight": "NaN"}, {"field0": 1}]
)
def test_unknown_fields_and_bad_values_are_errors(change):
    with pytest.raises(ValueError):
        ship.signature.validate(GOOD | change)


def test_spelling_does_not_change_a_call_s_identity():
    def identity(**change):
        return fingerprint(ship, ship.signature.validate(GOOD | change))

    assert identity() == identity(weight="2.00") == identity(weight=2.0, tags=[], _on=None)
    assert identity(tags=list("abcdef")) == identity(tags=list("fedcba")) != identity()
    assert identity(weight="2." + "0" * 40 + "1") != identity()


def test_from_schema_validates_and_fetches_no_reference():
    def make(schema):
        return Tool.from_schema(name="t", parameters=schema, handler=print).signature

    closed = make({"type": "object", "properties": {"n": {"type": "integer"}}})
    assert closed.validate({"n": 1}).value == {"n": 1}
    for bad in ({"n": "1"}, {"m": 1}):
        with pytest.raises(ValueError):
            closed.validate(bad)
    assert make({"type": "object"}).validate({"m": 1}).value == {"m": 1}
    with pytest.raises(Exception, match="Unresolvable"):
        make({"$ref": "http://127.0.0.1:1/schema"}).validate({})


def untyped(amount): ...
def variadic(*amounts: int): ...
def fine(amount: int): ...


@pytest.mark.parametrize(
    "define, cause",
    [
        (lambda: tool(untyped), "untyped.*amount has no type"),
        (lambda: tool(variadic), "variadic.*by name"),
        (lambda: tool(effect="write")(fine), "fine.*effect must be"),
        (lambda: tool(efect="read")(fine), "fine.*efect"),
        (lambda: tool(local=True)(fine), "fine.*only a read"),
        (lambda: tool(timeout=0)(fine), "fine.*timeout"),
        (lambda: tool(approval="no")(fine), "fine.*approval"),
        (lambda: tool(reconcile=lambda other: None)(fine), "fine.*reconcile must take"),
        (
            lambda: Tool.from_schema(name="s", parameters={"required": 1}, handler=print),
            "s.*Schema",
        ),
        (lambda: Agent("a", tools=[tool(fine), tool(fine)]), "duplicate tool name: fine"),
        (lambda: Agent("a", tools=[fine]), "fine is not a tool"),
        (lambda: Limits(max_steps=0), "max_steps"),
        (lambda: Model("m", api_key_env="sk-123"), "not the key"),
    ],
)
def test_a_wrong_definition_is_refused_by_name(define, cause):
    with pytest.raises(UsageError, match=cause):
        define()


def test_names_that_providers_reject_are_mapped_both_ways():
    given = ["a.b", "a_b", "a b", "c.d", "x" * 70 + "1", "x" * 70 + "2"]
    box = Toolbox([tool(name=name)(fine) for name in given])
    assert [box.find(alias).name for alias in box.by_alias] == given
    assert all(len(alias) <= 64 and alias.isidentifier() for alias in box.by_alias)
    assert box.find("a_b").name == "a_b" and box.find("c_d").name == "c.d"
