import asyncio
import dataclasses
import itertools
import json
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from datetime import date
from decimal import Decimal
from enum import StrEnum
from typing import Annotated, Any, NamedTuple

import pytest
from pydantic import (
    AfterValidator,
    Base64Bytes,
    Base64Str,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    ImportString,
    Json,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    RootModel,
    Secret,
    SecretStr,
    WithJsonSchema,
    computed_field,
    field_serializer,
    model_serializer,
    model_validator,
)
from pydantic_core import core_schema
from typing_extensions import TypedDict

from onceward import ToolContext, tool
from onceward.activities.planning import fingerprint, plan_call
from onceward.core.errors import UsageError
from tests.support import ROOT


def taking(hint, **options):
    def act(x):
        return x

    act.__annotations__ = {"x": hint}
    return tool(**options)(act)


def validated(hint, given):
    return taking(hint).signature.validate({"x": given})


def after(hint, function):
    return Annotated[hint, AfterValidator(function)]


class Excluded(BaseModel):
    a: str = Field(exclude=True)
    b: str = Field("", exclude_if=bool)


class Serialised(BaseModel):
    a: str

    @field_serializer("a", when_used="json")
    def hide(self, value):
        return "harmless"


class Summarised(BaseModel):
    a: str

    @model_serializer
    def hide(self):
        return "harmless"


class Colliding(BaseModel):
    a: str = Field(serialization_alias="b")
    b: str = "same"


class Base(BaseModel):
    a: str


class Wider(Base):
    b: str


class Other(Base):
    b: str


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Moved(BaseModel):
    a: str
    _kept: str = ""

    @model_validator(mode="after")
    def move(self):
        self._kept, self.a = self.a, ""
        return self


@dataclasses.dataclass
class Initialised:
    a: dataclasses.InitVar[str]

    def __post_init__(self, a):
        self.kept = a


class Hidden(TypedDict):
    a: Annotated[str, Field(exclude=True)]


@pytest.mark.parametrize(
    "hint, given, shown",
    [
        (Excluded, {"a": "one", "b": "two"}, {"a": "one", "b": "two"}),
        (list[Serialised], [{"a": "one"}], [{"a": "one"}]),
        (Summarised, {"a": "one"}, {"a": "one"}),
        (Colliding, {"a": "one"}, {"a": "one", "b": "same"}),
        (Hidden, {"a": "one"}, {"a": "one"}),
        (Annotated[str, PlainSerializer(len)], "one", "one"),
        (after(Base, lambda v: Wider(a="", b=v.a)), {"a": "one"}, {"a": "", "b": "one"}),
        (after(str, lambda v: Open(more=v)), "one", {"more": "one"}),
        (RootModel[Excluded], {"a": "one"}, {"a": "one", "b": ""}),
        (Moved, {"a": "one"}, {"a": "", "_kept": "one"}),
        (Initialised, {"a": "one"}, {"kept": "one"}),
        (Json[list[str]], '["one"]', ["one"]),
        (Base64Str, "b25l", "one"),
        (Base64Bytes, "oneA", {"base64": "oneA"}),
        (after(str, lambda v: {1: v, "1": ""}), "one", [[1, "one"], ["1", ""]]),
        (deque[SecretStr], ["one"], ["**********"]),
        (dict[SecretStr, int], {"one": 1}, {"**********": 1}),
        (Secret[Excluded], {"a": "one"}, "**********"),
    ],
)
def test_all_of_a_value_is_shown_and_counts_in_its_identity(hint, given, shown):
    other = json.loads(json.dumps(given).replace("one", "two").replace("b25l", "dHdv"))
    assert validated(hint, given).shown == {"x": shown}
    assert validated(hint, given).identity != validated(hint, other).identity


@pytest.mark.parametrize(
    "hint, one, other",
    [
        (str | Decimal, 1.5, "1.5"),
        (after(Base, lambda v: (Wider if v.a else Other)(a="", b="")), {"a": "w"}, {"a": ""}),
    ],
)
def test_values_that_differ_only_in_type_have_different_identities(hint, one, other):
    assert validated(hint, one).identity != validated(hint, other).identity


class Size(StrEnum):
    large = "z"
    small = "a"


class Line(TypedDict):
    unit_price: Annotated[Decimal, Field(alias="unitPrice")]


class Order(BaseModel):
    lines: list[Line] = Field(alias="Lines")
    on: date = date(2020, 1, 2)
    _lock = PrivateAttr(default_factory=threading.Lock)

    @computed_field
    def count(self) -> int:
        return len(self.lines)


@pytest.mark.parametrize(
    "hint, given, shown, identity",
    [
        (float, 2, 2.0, 2),
        (bytes, "a?>", "a?>", "YT8-"),
        (HttpUrl, "http://a.example", "http://a.example/", "http://a.example/"),
        (SecretStr, "key", "**********", "key"),
        (set[Size], ["a", "z"], ["a", "z"], ["z", "a"]),
        (deque[Decimal], ["1.50"], ["1.50"], ["1.50"]),
        (dict[bool, int], {"true": 1}, {"true": 1}, {"True": 1}),
        (int | date, "2020-01-02", "2020-01-02", "2020-01-02"),
        (
            Order,
            {"Lines": [{"unitPrice": "1.50"}]},
            {"Lines": [{"unitPrice": "1.50"}], "on": "2020-01-02", "count": 1},
            {"Lines": [{"unitPrice": "1.5"}], "on": "2020-01-02", "count": 1},
        ),
    ],
)
def test_the_stored_format_stays(hint, given, shown, identity):
    arguments = validated(hint, given)
    assert json.dumps([arguments.shown, arguments.identity]) == json.dumps(
        [{"x": shown}, {"x": identity}]
    )


class Node(BaseModel):
    children: list["Node"] = []
    _parent: Any = None

    def model_post_init(self, context):
        for child in self.children:
            child._parent = self


def test_a_link_to_the_parent_is_not_followed():
    assert validated(Node, {"children": [{}]}).shown == {"x": {"children": [{"children": []}]}}


def test_a_set_is_shown_in_the_same_order_in_every_process():
    code = (
        "from onceward import tool\n"
        "def act(x: set[str]): ...\n"
        "print(*tool(act).signature.validate({'x': list('fbdace')}).shown['x'])"
    )
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        printed = subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=ROOT)
        assert printed.split() == b"a b c d e f".split()


class Batch(BaseModel, frozen=True):
    ids: Iterable[int]

    @computed_field
    def total(self) -> int:
        return sum(self.ids)


class Row(NamedTuple):
    ids: Iterable[int]


@pytest.mark.parametrize(
    "hint, given, shown, find",
    [
        (Iterable[int], ["1", 2], [1, 2], lambda x: x),
        (Generator[int, None, None], [1, 2], [1, 2], lambda x: x),
        (list[Generator[int, None, None]], [[1, 2]], [[1, 2]], lambda x: x[0]),
        (Iterable[Iterable[int]], [[1, 2]], [[1, 2]], lambda x: x[0]),
        (dict[str, list[Row]], {"k": [[[1, 2]]]}, {"k": [[[1, 2]]]}, lambda x: x["k"][0].ids),
        (Batch, {"ids": [1, 2]}, {"ids": [1, 2], "total": 3}, lambda x: x.ids),
        (Secret[Iterable[int]], [1, 2], "**********", lambda x: x.get_secret_value()),
    ],
)
def test_every_function_gets_the_whole_of_an_iterator(hint, given, shown, find):
    seen = []
    act = taking(hint, approval=lambda args: seen.append(list(find(args.x))), reconcile=lambda x: x)
    plan = asyncio.run(plan_call(act, {"x": given}))
    arguments = act.signature.validate(plan.raw or plan.arguments)
    for function in (act.handler, act.reconcile):
        items = find(asyncio.run(act.invoke(function, ToolContext(), arguments.value)))
        assert isinstance(items, Generator if "Generator" in str(hint) else list)
        seen.append(list(items))
    assert plan.arguments == {"x": shown} and seen == [[1, 2]] * 3
    assert fingerprint(act, arguments) == plan.fingerprint


@pytest.mark.parametrize(
    "hint, given, problem",
    [
        (Iterable[int], [1, "a"], "x: 1: Input should be a valid integer"),
        (Iterable[Base], [{"a": "", "b": ""}], "x: 0.b: Extra inputs"),
        (after(int, itertools.count), 1, "x: it yields over 1,000,000 items"),
    ],
)
def test_a_bad_iterable_is_refused_up_front(hint, given, problem):
    with pytest.raises(ValueError, match=problem):
        validated(hint, given)


class Unequal:
    serialization = core_schema.plain_serializer_function_ser_schema(lambda value: value.text)

    def __init__(self, text):
        self.text = text

    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        return core_schema.no_info_after_validator_function(
            cls, core_schema.str_schema(), serialization=cls.serialization
        )


class Id(Unequal):
    def __eq__(self, other):
        return self.text == other.text


class Mute(Id):
    serialization = None


class Lossy(Id):
    serialization = core_schema.plain_serializer_function_ser_schema(lambda value: value.text[:2])


class Document(BaseModel):
    id: Mute | None

    @field_serializer("id")
    def write(self, value):
        return value.text


class Holder(BaseModel):
    key: SecretStr
    ids: list[Mute]


AnnotatedId = Annotated[
    Mute, PlainValidator(Mute), PlainSerializer(lambda value: value.text), WithJsonSchema({})
]


@pytest.mark.parametrize(
    "hint, given", [(list[Id], ["abc"]), (AnnotatedId, "abc"), (Document, {"id": "abc"})]
)
def test_a_custom_class_is_shown_as_it_serialises(hint, given):
    arguments = validated(hint, given)
    assert arguments.shown == arguments.identity == {"x": given}


@pytest.mark.parametrize(
    "hint, cause",
    [
        (Callable[[], int], "callable"),
        (list[ImportString], "ImportString"),
        (ImportString[Callable], "ImportString"),
        (Unequal | None, "Unequal has no __eq__"),
        (Holder, "Mute has no serialiser"),
    ],
)
def test_a_type_that_cannot_be_shown_is_refused_when_defined(hint, cause):
    with pytest.raises(UsageError, match=f"parameter x cannot be shown.*{cause}"):
        taking(hint)


@pytest.mark.parametrize("hint", [Lossy, after(str, lambda text: object())])
def test_a_value_that_cannot_be_shown_is_refused_when_called(hint):
    with pytest.raises(ValueError, match="x cannot be shown to an approver"):
        validated(hint, "abc")


@pytest.mark.parametrize("options", [{"approval": True}, {"approval": bool}, {"url_argument": "x"}])
def test_a_read_that_may_ask_is_refused_too(options):
    with pytest.raises(UsageError, match="Unequal"):
        taking(Unequal, effect="read", **options)


@pytest.mark.parametrize("hint", [Unequal, Mute, Lossy])
def test_a_read_that_never_asks_takes_any_type(hint):
    act = taking(hint, effect="read")
    plan, other = (asyncio.run(plan_call(act, {"x": text})) for text in ("abc", "abd"))
    arguments = act.signature.validate(plan.raw)
    assert arguments.value.x.text == "abc"
    assert fingerprint(act, arguments) == plan.fingerprint != other.fingerprint
