"""Someone's own Temporal application."""

from datetime import timedelta

from temporalio import activity, workflow


@activity.defn
async def shout(text: str) -> str:
    return text.upper()


@workflow.defn
class Complaint:
    @workflow.run
    async def run(self, text: str) -> str:
        result = await workflow.execute_child_workflow("AgentWorkflow", {"prompt": text})
        return await workflow.execute_activity(
            shout, result["answer"], start_to_close_timeout=timedelta(seconds=9)
        )
