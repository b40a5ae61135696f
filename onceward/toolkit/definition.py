"""`@tool` and `Tool`: a function, and what it may do to the world."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Self, TypedDict, Unpack, get_args, overload

import anyio
from temporalio.common import RetryPolicy

from onceward.core import names
from onceward.core.durations import Duration, seconds
from onceward.core.errors import UsageError
from onceward.core.plans import DEFAULT_TIMEOUT, DEFAULT_VERSION, Effect
from onceward.core.text import Json
from onceward.toolkit.signatures import FunctionSignature, SchemaSignature, Signature
from onceward.toolkit.signatures import ToolContext as ToolContext

Function = Callable[..., Any]


class Options(TypedDict, total=False):
    effect: Effect
    approval: bool | Callable[[Any], Any] | None
    reconcile: Function | None
    repeatable: bool
    timeout: Duration
    retry: RetryPolicy | None
    untrusted: bool
    local: bool
    version: str | int
    allow: Callable[[ToolContext], Any] | None
    health: Callable[[], Any] | None
    url_argument: str | None


@dataclass(eq=False)
class Tool:
    name: str
    description: str
    signature: Signature
    handler: Function
    _: KW_ONLY
    effect: Effect = "once"
    approval: bool | Callable[[Any], Any] | None = None  # By default, writes ask.
    reconcile: Function | None = None
    repeatable: bool = False  # An identical write for the same message needs no approval.
    timeout: Duration = DEFAULT_TIMEOUT
    retry: RetryPolicy | None = None
    untrusted: bool = False
    local: bool = False
    version: str | int = DEFAULT_VERSION
    allow: Callable[[ToolContext], Any] | None = None
    health: Callable[[], Any] | None = None
    url_argument: str | None = None  # Holds a URL that the tool requests, so it can leak data.

    def __post_init__(self) -> None:
        self.timeout_seconds = seconds(self.timeout, "timeout")
        if self.approval is None:
            self.approval = self.effect != "read"
        if not (0 < len(self.name) <= 200 and self.name.isprintable()):
            raise ValueError("its name must be 1 to 200 printable characters")
        if self.name.startswith(names.RESERVED_PREFIX):
            raise ValueError(f"names that start with {names.RESERVED_PREFIX} are reserved")
        if self.effect not in get_args(Effect):
            raise ValueError(f"effect must be read, idempotent or once, not {self.effect!r}")
        if not (isinstance(self.approval, bool) or callable(self.approval)):
            raise ValueError("approval must be a bool or a function of the arguments")
        if self.local and self.effect != "read":
            raise ValueError("only a read can be local, because a local activity may run again")
        if self.reconcile and self.effect == "read":
            raise ValueError("a read has no effect to reconcile")
        if inspect.isgeneratorfunction(self.handler) or inspect.isasyncgenfunction(self.handler):
            raise ValueError("it must return its result, not yield")
        if self.repeatable and self.effect == "read":
            raise ValueError("only a write can be repeatable: reads always may repeat")
        if self.retry:
            _check_retry(self.retry)

    @classmethod
    def from_function(
        cls,
        function: Function,
        *,
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[Options],
    ) -> Self:
        name = name or getattr(function, "__name__", "")
        may_ask = options.get("effect") != "read" or bool(
            options.get("approval") or options.get("url_argument")
        )
        try:
            signature = FunctionSignature(function, options.get("reconcile"), may_ask)
            return cls(name, description or signature.description, signature, function, **options)
        except Exception as error:
            raise UsageError(f"Tool {name or function}: {error}") from error

    @classmethod
    def from_schema(
        cls,
        *,
        name: str,
        description: str = "",
        parameters: Json,
        handler: Callable[[ToolContext, Json], Any],
        **options: Unpack[Options],
    ) -> Self:
        """A tool for any JSON Schema. `handler` and `reconcile` get `(ctx, arguments)`."""
        try:
            return cls(name, description, SchemaSignature(parameters), handler, **options)
        except (TypeError, ValueError) as error:
            raise UsageError(f"Tool {name}: {error}") from error

    @property
    def parameters(self) -> Json:
        return self.signature.schema

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function itself, with none of the guards."""
        return self.handler(*args, **kwargs)

    async def invoke(self, function: Function, ctx: ToolContext, value: Any) -> Any:
        args, kwargs = self.signature.bind(function, ctx, value)
        return await call(function, *args, **kwargs)


def _check_retry(retry: RetryPolicy) -> None:
    """Temporal would refuse these only when the call is scheduled, and the run would hang."""
    if retry.maximum_attempts == 1:
        return
    if retry.maximum_attempts < 0 or retry.initial_interval < timedelta():
        raise ValueError("retry cannot have a negative number of attempts or interval")
    if retry.backoff_coefficient < 1:
        raise ValueError("retry needs a backoff_coefficient of at least 1")
    if retry.maximum_interval and retry.maximum_interval < retry.initial_interval:
        raise ValueError("retry has a maximum_interval below its initial_interval")


class Toolset(ABC):
    """Tools that are known only after connecting to something."""

    timeout_seconds = DEFAULT_TIMEOUT  # Of its slowest write.

    @abstractmethod
    def open(self) -> AbstractAsyncContextManager[list[Tool]]: ...


@overload
def tool(function: Function, /) -> Tool: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[Options]
) -> Callable[[Function], Tool]: ...
def tool(function: Function | None = None, /, **options: Any) -> Tool | Callable[[Function], Tool]:
    """Make a tool from a typed function. Without `effect`, it is a write that runs once."""

    def make(function: Function) -> Tool:
        return Tool.from_function(function, **options)

    return make if function is None else make(function)


async def call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call user code. A sync function gets a thread at once, however many are busy."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await anyio.to_thread.run_sync(
        partial(function, *args, **kwargs),
        abandon_on_cancel=True,
        limiter=anyio.CapacityLimiter(math.inf),
    )
    return await result if inspect.isawaitable(result) else result
