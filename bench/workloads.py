"""The stacks that are compared, and what they are asked to do."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Peer:
    script: str
    venv: str
    temporal: bool = True
    env: dict[str, str] = field(default_factory=dict)


PEERS = {
    "onceward": Peer("onceward_agent.py", "onceward"),
    "onceward-local": Peer("onceward_agent.py", "onceward", env={"BENCH_LOCAL_READS": "1"}),
    "floor": Peer("floor.py", "floor"),
    "floor-local": Peer("floor.py", "floor", env={"BENCH_LOCAL_READS": "1"}),
    "pydantic": Peer("pydantic_temporal.py", "pydantic"),
    "pydantic-nocan": Peer("pydantic_temporal.py", "pydantic", env={"BENCH_CONTINUE_AS_NEW": "0"}),
    "openai": Peer("openai_temporal.py", "openai"),
    "tah": Peer("agent_harness.py", "tah"),
    "langgraph": Peer("langgraph_sqlite.py", "langgraph", temporal=False),
    "dbos": Peer("pydantic_dbos.py", "dbos", temporal=False),
}


@dataclass(frozen=True)
class Workload:
    runs: int = 1
    concurrency: int = 1
    steps: int = 5
    width: int = 1
    result_bytes: int = 1000
    tool: str = "lookup"
    timeout: int = 120

    def flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in vars(self).items()]


WORKLOADS = {
    "latency": Workload(runs=3, steps=10),
    "throughput": Workload(runs=100, concurrency=50),
    "wide": Workload(runs=3, width=8),
    "long50": Workload(steps=50, result_bytes=4000),
    "long200": Workload(steps=200, result_bytes=4000, timeout=300),
    "long500": Workload(steps=500, result_bytes=4000, timeout=300),
    "big": Workload(steps=1, result_bytes=3_000_000, timeout=25),
    "crash": Workload(runs=30, concurrency=30, tool="charge", timeout=300),
}
REPEATED = ("latency", "throughput", "wide", "long50")
WARM_UP = Workload(steps=2, timeout=30)
