"""Temporal's workflow sandbox, without a fresh import of Onceward for every run."""

from dataclasses import replace

from temporalio.worker import WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner


def sharing_our_modules(runner: WorkflowRunner | None) -> WorkflowRunner:
    """They hold no state. Reading them again would also mix in a newly installed version."""
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules("onceward"))
