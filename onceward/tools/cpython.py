"""`run_cpython()`: full CPython and the user's packages, inside bubblewrap."""

import asyncio
import contextlib
import json
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from onceward.core.errors import ToolError, UsageError
from onceward.toolkit.definition import Tool, tool

OUTPUT_BYTES = 100_000
SCRATCH_BYTES = 64_000_000
# Run first, inside the sandbox. Hard limits cannot be raised again there.
_PRELUDE = """
import ast, resource, sys
memory, seconds = map(int, sys.argv[1:])
for limit, value in ((resource.RLIMIT_AS, memory), (resource.RLIMIT_CPU, seconds),
                     (resource.RLIMIT_NPROC, 64), (resource.RLIMIT_CORE, 0)):
    resource.setrlimit(limit, (value, value))
tree, scope = ast.parse(sys.stdin.buffer.read(), "<code>"), {"__name__": "__main__"}
last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
exec(compile(tree, "<code>", "exec"), scope)
value = last and eval(compile(ast.Expression(last.value), "<code>", "eval"), scope)
if value is not None:
    print(value)
"""
_LAYOUT = """
import json, os, site, sys, sysconfig
print(json.dumps([os.path.realpath(sys.executable), os.path.join(sys.base_prefix, "lib"),
                  sysconfig.get_path("stdlib"), *site.getsitepackages()]))
"""


@cache
def _sandbox(python: str) -> list[str]:
    """Only the interpreter and libraries are visible, not the project around a venv."""
    try:
        found = subprocess.run(
            [python, "-Ic", _LAYOUT], capture_output=True, check=True, timeout=20
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise UsageError(f"run_cpython: {python} is not a working Python: {error}") from None
    binary, libraries, stdlib, *packages = json.loads(found.stdout)
    command = ["--unshare-all", "--unshare-user", "--disable-userns", "--uid", "65534"]
    command += ["--cap-drop", "ALL", "--die-with-parent", "--new-session", "--clearenv"]
    command += ["--dev", "/dev", "--remount-ro", "/dev"]
    command += ["--size", str(SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    for path in ["/usr/lib", "/usr/lib64", "/lib", "/lib64", libraries, stdlib, *packages, binary]:
        command += ["--ro-bind", path, path] if Path(path).exists() else []
    command += ["--remount-ro", "/", "--setenv", "PYTHONPATH", ":".join(packages)]
    command += ["--setenv", "LD_LIBRARY_PATH", libraries, "--setenv", "OMP_NUM_THREADS", "1"]
    return [*command, binary, "-SBuX", "utf8", "-c", _PRELUDE]


def run_cpython(
    python: str = sys.executable, *, packages: str = "", seconds: int = 30, memory_mb: int = 1024
) -> Tool:
    """A `run_python` tool on this interpreter's packages. `packages` names them to the model."""
    arguments = [*_sandbox(python), str(memory_mb * 2**20), str(seconds)]

    async def run_python(code: str) -> str:
        if not (bwrap := shutil.which("bwrap")):
            raise ToolError("The sandbox is missing (bubblewrap is not installed), so no code ran.")
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            bwrap, *arguments, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.STDOUT, env={}
        )
        assert process.stdin and process.stdout
        output, problem = b"", None
        try:
            async with asyncio.timeout(seconds):
                process.stdin.write(code.encode())
                process.stdin.close()
                while len(output) <= OUTPUT_BYTES and (chunk := await process.stdout.read(65536)):
                    output += chunk
                if len(output) > OUTPUT_BYTES:
                    problem = f"Stopped: it printed over {OUTPUT_BYTES:,} bytes."
                elif status := await process.wait():
                    problem = f"It failed with exit status {status}."
        except TimeoutError:
            problem = f"Stopped: it ran for over {seconds} seconds."
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()
        text = output.decode(errors="replace")
        if problem:
            raise ToolError(f"{problem}\n{text[-4000:]}")
        return text.rstrip("\n") or "(The code printed nothing.)"

    async def health() -> None:
        await run_python("pass")

    description = (
        "Run Python in a sandbox, and get what it prints and the value of its last expression. "
        f"There is no network, and nothing is kept between calls. It may run for {seconds} seconds."
        + (f" Installed: {packages}." if packages else "")
    )
    return tool(effect="read", description=description, timeout=seconds + 10, health=health)(
        run_python
    )
