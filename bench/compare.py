"""Run workloads against peers, each on a fresh Temporal server, model server and worker.

A step is one model turn and its tool calls; a run's final model turn is overhead.
Prints a Markdown table per workload and appends every measurement to --out as JSON lines.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import statistics
import sys
import time
from pathlib import Path

from bench.stack import Json, Stack, cpu_seconds, fresh_stack, peak_rss_mb, wait_until
from bench.workloads import PEERS, REPEATED, WORKLOADS, Workload
from onceward.runtime.devserver import TUNING

CACHE = Path.home() / ".cache" / "onceward-bench"
KILLS = 5
EFFECTS_BETWEEN_KILLS = 15


async def measure(stack: Stack, load: Workload) -> Json:
    await stack.ledger("DELETE")
    bytes_before = stack.local_bytes()
    samples: list[tuple[float, float, float]] = []
    driving = asyncio.create_task(stack.drive(load))
    while True:  # Bounded by the driver's timeout.
        samples.append((time.time(), cpu_seconds(stack.worker), cpu_seconds(stack.server)))
        if driving.done():
            break
        await asyncio.wait([driving], timeout=0.05)
    report = driving.result()
    # Count CPU only while the driver's clock ran, not while it was importing or exiting.
    began, wall = report["started_at"], report["wall_s"]
    first = max(s for s in samples if s[0] <= began)
    last = min(s for s in samples if s[0] >= began + wall)
    events, size, executions = await stack.history(report["workflow_ids"])
    size += stack.local_bytes() - bytes_before
    ledger = await stack.ledger()
    steps = max(1, ledger["distinct_model_requests"] - load.runs)
    latency = statistics.median(report["latencies_s"] or [wall])
    return {
        "failed_runs": len(report["errors"]),
        "steps_reached": ledger["furthest_turn"],
        "wall_s": wall,
        "steps_per_s": steps / wall,
        "ms_per_step": 1000 * latency / max(1, ledger["furthest_turn"]),
        "worker_cpu_ms_per_step": 1000 * (last[1] - first[1]) / steps,
        "server_cpu_ms_per_step": 1000 * (last[2] - first[2]) / steps,
        "peak_rss_mb": peak_rss_mb(stack.worker),
        "events_per_step": events / steps,
        "kb_per_step": size / steps / 1000,
        "stored_mb": size / 1e6,
        "executions": executions,
        "errors": await stack.explain(report["errors"]),
    }


async def crash(stack: Stack, load: Workload) -> Json:
    """SIGKILL and restart the worker each time a few more effects have landed."""
    await stack.ledger("DELETE")
    driving = asyncio.create_task(stack.drive(load))

    async def advance(amount: int, *counters: str) -> None:
        async def total() -> int:
            ledger = await stack.ledger()
            return sum(ledger[name] for name in counters)

        target = await total() + amount

        async def reached() -> bool:
            return driving.done() or await total() >= target

        await wait_until(reached, load.timeout)

    boots: list[float] = []
    resumes: list[float] = []
    restarted_at = time.time()
    for _ in range(KILLS):
        await advance(EFFECTS_BETWEEN_KILLS, "effects")
        if driving.done():
            break
        stack.worker.kill()
        stack.worker.wait()
        await asyncio.sleep(0.1)  # Let requests already sent reach the ledger.
        restarted_at = time.time()
        progress = asyncio.create_task(advance(1, "effects", "model_requests"))
        await stack.start_worker()
        boots.append(time.time() - restarted_at)
        await progress
        resumes.append(time.time() - restarted_at)
    report = await driving
    ledger = await stack.ledger()
    return {
        "kills": len(boots),
        "runs_lost": len(report["errors"]),
        "missing_effects": load.runs * load.steps * load.width - ledger["distinct_effects"],
        "duplicate_effects": ledger["effects"] - ledger["distinct_effects"],
        "repeated_model_calls": ledger["model_requests"] - ledger["distinct_model_requests"],
        "boot_s": statistics.median(boots or [0]),
        "resume_s": statistics.median(resumes or [0]),
        "worst_resume_s": max(resumes, default=0),
        "last_restart_to_done_s": report["started_at"] + report["wall_s"] - restarted_at,
        "wall_s": report["wall_s"],
        "errors": await stack.explain(report["errors"]),
    }


def print_table(workload: str, samples: dict[str, list[Json]]) -> None:
    columns = [name for name in next(iter(samples.values()))[0] if name != "errors"]
    print(f"\n## {workload}\n\n| peer | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for peer, rows in samples.items():
        medians = [statistics.median(row[name] for row in rows) for name in columns]
        print(f"| {peer} | {' | '.join(f'{round(value, 1):g}' for value in medians)} |")
    for peer, rows in samples.items():
        for error in sorted({error for row in rows for error in row["errors"]}):
            print(f"\n{peer}: {error}")
    sys.stdout.flush()


async def run(args: argparse.Namespace) -> None:
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for workload in args.workloads:
        experiment = crash if workload == "crash" else measure
        samples: dict[str, list[Json]] = {}
        for peer in args.peers * args.rounds:
            async with fresh_stack(PEERS[peer], args, f"{workload}-{peer}") as stack:
                for _ in range(args.repeats if workload in REPEATED else 1):
                    row = await experiment(stack, WORKLOADS[workload])
                    samples.setdefault(peer, []).append(row)
                    with args.out.open("a") as out:
                        print(json.dumps({"workload": workload, "peer": peer, **row}), file=out)
        print_table(workload, samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help=f"for {', '.join(REPEATED)}")
    parser.add_argument("--rounds", type=int, default=1, help="take turns, to even out noise")
    parser.add_argument("--venvs", type=Path, default=CACHE / "venvs")
    parser.add_argument("--out", type=Path, default=CACHE / "results" / "results.jsonl")
    parser.add_argument("--slot", type=int, default=0, help="added to ports 7310 and 9400")
    parser.add_argument(
        "--server-config", nargs="*", default=TUNING, metavar="KEY=VALUE", help="none: stock"
    )
    asyncio.run(run(parser.parse_args()))


if __name__ == "__main__":
    main()
