"""The exceptions that users raise or catch."""


class OncewardError(Exception):
    """Something that the person can put right. The message says what."""


class UsageError(OncewardError, ValueError):
    """A wrong definition, setting or input."""


class RunFailed(OncewardError):
    """The run ended without a result."""


class RunCancelled(RunFailed):
    """The run was cancelled."""


class ToolError(Exception):
    """Raise from a tool to say: nothing happened; tell the model why."""


class RetryableError(Exception):
    """Raise from a tool to say: nothing happened; try again."""
