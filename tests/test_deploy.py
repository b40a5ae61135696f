import asyncio
import json
import subprocess

import yaml

from onceward.core.plans import DEFAULT_TIMEOUT
from onceward.runtime.devserver import TUNING, find_binary
from onceward.runtime.plugin import SHUTDOWN_MARGIN
from tests.support import ROOT, program


def test_compose_file_is_valid_and_keeps_to_loopback():
    command = [program("docker-compose"), "--profile", "monitoring", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, cwd=ROOT))["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert len(ports) == 3 and {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert not {"ports", "container_name"} & services["worker"].keys()  # Either stops --scale.
    assert (
        services["worker"]["stop_grace_period"] == "1m0s" and DEFAULT_TIMEOUT + SHUTDOWN_MARGIN < 60
    )


def test_the_server_is_tuned_like_the_embedded_one():
    config = yaml.safe_load((ROOT / "deploy" / "temporal.yml").read_text())
    assert [f"{name}={json.dumps(value[0]['value'])}" for name, value in config.items()] == TUNING


def test_the_namespace_script_can_run_twice(processes):
    folder = asyncio.run(find_binary()).rpartition("/")[0]
    processes.env |= {"TEMPORAL_NAMESPACE": "made", "PATH": f"{folder}:{processes.env['PATH']}"}
    runs = [processes.run("sh", ROOT / "deploy" / "namespace.sh") for _ in range(2)]
    assert [(run.returncode, "registered" in run.stdout) for run in runs] == [(0, True), (0, False)]


def test_alert_rules():
    folder = ROOT / "deploy" / "prometheus"
    for arguments in (["check", "config", "prometheus.yml"], ["test", "rules", "alerts_test.yml"]):
        done = subprocess.run(
            [program("promtool"), *arguments], cwd=folder, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
