"""Running an activity among workers of which some cannot: they lack a key, or are out of date."""

from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

from onceward.core import names
from onceward.workflows import format1
from onceward.workflows.cancellation import is_cancelled


def met_the_wrong_worker(error: ActivityError) -> bool:
    """Each failure of ours has a type. The SDK gives none when it cannot decode the input."""
    cause = error.cause
    return (
        isinstance(cause, ApplicationError)
        and cause.type in (None, names.NOT_REGISTERED)
        and not is_cancelled()
        and format1.is_past()
    )


async def execute(activity: str, request: object, **options: Any) -> Any:
    """Attempts that such a worker has used up do not count."""
    while True:
        try:
            return await workflow.execute_activity(activity, request, **options)
        except ActivityError as error:
            if not met_the_wrong_worker(error):
                raise
