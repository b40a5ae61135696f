import pytest
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter
from temporalio.worker import Worker

from onceward import Agent, OncewardError, OncewardPlugin, tool
from onceward.testing import ScriptedModel, call
from tests.host_app import Complaint, shout


def note(text: str) -> str:
    return text


@pytest.mark.parametrize("converter", [DataConverter.default, pydantic_data_converter])
def test_an_agent_is_a_child_workflow_on_the_user_s_own_worker(onceward, converter, tmp_path):
    model = onceward.enter(ScriptedModel([call("note", text="a"), "Noted."])).model()
    plugin = OncewardPlugin(Agent("a", tools=[tool(approval=False)(note)], model=model))

    async def complain():
        client, queue = (
            await Client.connect(onceward.address, data_converter=converter),
            str(tmp_path),
        )
        async with Worker(
            client, task_queue=queue, workflows=[Complaint], activities=[shout], plugins=[plugin]
        ):
            return await client.execute_workflow(Complaint.run, "Late.", id=queue, task_queue=queue)

    assert onceward.wait(complain()) == "NOTED."


def test_a_tool_may_not_share_a_name_with_an_activity(onceward):
    plugin = OncewardPlugin(Agent("a", tools=[tool(name="shout")(note)]))
    with pytest.raises(OncewardError, match="shout has the name"):
        Worker(onceward.temporal, task_queue="q", activities=[shout], plugins=[plugin])
