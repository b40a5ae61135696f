import sys

import pytest
from temporalio import activity
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter
from temporalio.worker import Worker

from onceward import Agent, OncewardPlugin, tool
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


@activity.defn(name="shout")
async def renamed() -> None: ...


@pytest.mark.parametrize("theirs", [shout, renamed])
def test_a_tool_may_not_share_a_name_with_an_activity(onceward, theirs):
    plugin = OncewardPlugin(Agent("a", tools=[tool(name="shout")(note)]))
    with pytest.raises(ValueError, match="More than one activity named shout"):
        Worker(onceward.temporal, task_queue="q", activities=[theirs], plugins=[plugin])


def test_importing_changes_nothing_in_the_process(processes):
    (processes.folder / ".env").write_text("FROM_THE_FILE=1\n")
    code = (
        "import os, sys, temporalio.worker, anyio; hooks = list(sys.meta_path); "
        "from onceward import *; from onceward.tools import *; "
        "print('FROM_THE_FILE' in os.environ, "
        "[hook for hook in sys.meta_path if 'onceward.' in repr(hook) and hook not in hooks])"
    )
    assert processes.run(sys.executable, "-c", code).stdout == "False []\n"
