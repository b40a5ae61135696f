"""What a failed request to Temporal means to the person who made it."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.client import Client, WorkflowHandle, WorkflowQueryFailedError
from temporalio.service import RPCError, RPCStatusCode

from onceward.core import names
from onceward.core.errors import OncewardError

QUERY_TIMEOUT = timedelta(seconds=10)
_NO_POLLER = (
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.FAILED_PRECONDITION,
)
REFUSALS = (
    RPCStatusCode.PERMISSION_DENIED,
    RPCStatusCode.UNIMPLEMENTED,
    RPCStatusCode.INVALID_ARGUMENT,
)


class NoWorker(OncewardError):
    pass


class NoRun(OncewardError):
    pass


@contextlib.contextmanager
def about(run_id: str) -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise NoRun(f"No such run: {run_id} ({error.message}). Try `onceward list`.") from None
        raise


async def query(handle: WorkflowHandle[Any, Any], name: str, *args: Any) -> Any:
    try:
        with about(handle.id):
            return await handle.query(name, args=args, rpc_timeout=QUERY_TIMEOUT)
    except WorkflowQueryFailedError as error:
        raise OncewardError(f"Run {handle.id} cannot be queried: {error.message}") from None
    except RPCError as error:
        if error.status in _NO_POLLER:
            raise NoWorker(
                f"No worker answers for {handle.id}. Start `onceward worker`. "
                f"If one runs, this run has had no task yet, "
                f"like a cron between firings: `onceward audit` shows its calls."
            ) from None
        raise


async def decode(client: Client, payloads: Sequence[Payload]) -> Any:
    """The first of the payloads, if there is one."""
    if not payloads:
        return None
    converter, [payload, *_] = client.data_converter, payloads
    if payload.metadata.get("encoding") == names.ENCRYPTED and not converter.payload_codec:
        raise OncewardError("This run is encrypted. Set ONCEWARD_ENCRYPTION_KEYS.")
    try:
        return (await converter.decode([payload]))[0]
    except KeyError:  # It is still encrypted.
        key_id = payload.metadata.get("encryption-key-id", b"").decode()
        raise OncewardError(
            f"No key in ONCEWARD_ENCRYPTION_KEYS opens this data (key id {key_id})."
        ) from None


async def last_failure(client: Client, pending: PendingActivityInfo) -> str:
    """Why an activity is being retried; empty if it is not."""
    if not pending.HasField("last_failure"):
        return ""
    error = await client.data_converter.decode_failure(pending.last_failure)
    return str(getattr(error, "message", error))
