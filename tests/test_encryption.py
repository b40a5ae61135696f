import asyncio
import base64
import json
import os
import ssl
import subprocess
import uuid

import pytest
from temporalio.client import Client as TemporalClient
from temporalio.converter import DataConverter
from temporalio.worker import Worker

from onceward import Agent, Client, OncewardPlugin
from onceward.runtime.devserver import DevServer
from onceward.runtime.encryption import encrypting
from onceward.testing import Scenario, ScriptedModel, call
from tests.models.wire import error, in_turn
from tests.support import QUICK, Processes, eventually, outcomes, program
from tests.test_rewinds import Shop, obey

MARKER = "zq-marker-7"
OLD, NEW = (base64.b64encode(os.urandom(32)).decode() for _ in range(2))


def test_nothing_readable_is_stored_and_keys_rotate(onceward, ledger, tmp_path):
    server = onceward.enter(DevServer(database=tmp_path / "db" / "temporal.sqlite"))
    with Processes(server.address, tmp_path) as processes:
        script = [call("echo", text=MARKER, times=9000), call("gated_mail", item=MARKER)]
        processes.model(onceward, in_turn(*script, MARKER, error(401, MARKER)))
        processes.env |= {"LEDGER_URL": ledger.url, "ONCEWARD_ENCRYPTION_KEYS": OLD}
        worker = processes.worker()
        context = json.dumps({"a": MARKER})
        processes.launch("run", MARKER, "--id", "plain-id", "--user", MARKER, "--context", context)
        [waiting] = eventually(lambda: json.loads(processes.cli("approvals", "--json").stdout))
        worker.terminate()
        for keys, cause in [("", "is encrypted"), (NEW, "No key")]:
            processes.env["ONCEWARD_ENCRYPTION_KEYS"] = keys
            assert cause in processes.cli("audit", "plain-id").stderr
        processes.env["ONCEWARD_ENCRYPTION_KEYS"] = f"{NEW}, {OLD}"
        processes.worker()
        assert processes.cli("approve", waiting["id"], "--by", MARKER).returncode == 0
        assert MARKER in processes.cli("send", "plain-id", MARKER).stderr.splitlines()[-1]
    assert [delivery["item"] for delivery in ledger.deliveries] == [MARKER]
    files = [
        path
        for folder in ("db", "results")
        for path in (tmp_path / folder).rglob("*")
        if path.is_file()
    ]
    stored = b"".join(path.read_bytes() for path in files)
    assert any("results" in path.parts for path in files) and b"plain-id" in stored
    assert MARKER.encode() not in stored


@pytest.mark.parametrize("wrong_keys", [[], [NEW]], ids=["no key", "another key"])
def test_a_worker_that_lacks_the_key_leaves_a_conversation_untouched(onceward, wrong_keys):
    def connect(keys):
        converter = encrypting(list(map(base64.b64decode, keys))) if keys else DataConverter.default
        return onceward.wait(TemporalClient.connect(onceward.address, data_converter=converter))

    shop = Shop(approval=True, retry=QUICK)
    model = onceward.enter(ScriptedModel(obey))
    agents = [Agent("a", tools=shop.agent.tools, model=model.model())]
    right, wrong = connect([OLD]), connect(wrong_keys)
    client = Client(right, f"keys-{uuid.uuid4()}")
    run = Scenario(onceward, client, onceward.wait(client.start("A")), model)
    raw = right.get_workflow_handle(run.run.id)

    async def until_history_has(kind):
        async for event in raw.fetch_history_events(wait_new_event=True):
            if event.HasField(f"{kind}_event_attributes"):
                return

    def worker(temporal, **options):
        plugins = [OncewardPlugin(*agents)]
        return Worker(temporal, task_queue=client.task_queue, plugins=plugins, **options)

    async def scenario():
        async with worker(wrong):
            await until_history_has("workflow_task_failed")
        async with worker(right, max_cached_workflows=0):
            call = await anext(e.data async for e in run.run.events() if e.kind == "approval")
        # Only the wrong worker takes activities, until it has used up all attempts at the write.
        async with worker(right, no_remote_activities=True, max_cached_workflows=0):
            await raw.signal("approve", call["id"])
            await until_history_has("timer_canceled")
        async with worker(wrong):
            await until_history_has("activity_task_failed")
        async with worker(right):
            return await run.run.result()

    assert onceward.wait(scenario(), 120).unknown_effects == []
    assert shop.paid == ["A"] and outcomes(run) == ["ok"]


def test_tls_is_set_by_temporal_s_own_variables(onceward, monkeypatch):
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=localhost"
    extensions = ["-addext", "subjectAltName=DNS:localhost", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(
        [program("openssl"), *request.split(), *extensions], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert", "key")
    context.set_alpn_protocols(["h2"])

    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def terminate_tls(reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection(*onceward.address.split(":"))
        await asyncio.gather(
            pipe(reader, inner_writer), pipe(inner_reader, writer), return_exceptions=True
        )

    proxy = onceward.wait(asyncio.start_server(terminate_tls, "127.0.0.1", 0, ssl=context))
    monkeypatch.setenv("TEMPORAL_ADDRESS", f"localhost:{proxy.sockets[0].getsockname()[1]}")
    with pytest.raises(Exception, match="No Temporal server answers"):
        onceward.wait(Client.connect())
    monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", "cert")
    assert onceward.wait(onceward.wait(Client.connect(task_queue="none")).has_worker()) is False
