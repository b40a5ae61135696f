import asyncio
import socket

import pytest

from onceward import ToolError
from onceward.tools import python, run_cpython, run_python
from tests.support import ROOT, program


@pytest.fixture(params=["monty", "bubblewrap"])
def run(request, monkeypatch):
    monkeypatch.setattr(python, "SECONDS", 2)
    if request.param == "bubblewrap":
        program("bwrap")
    chosen = run_python if request.param == "monty" else run_cpython(seconds=3, memory_mb=300)
    return lambda code: asyncio.run(chosen(code=code))


def test_gives_what_is_printed_and_the_last_value(run):
    assert run("import math\nprint('a')\n{'n': math.isqrt(50)}") == "a\n{'n': 7}"
    assert run("class P:\n    def __str__(self): return '\xe9'\nx = '\xe9'; P()  # shown") == "\xe9"
    with pytest.raises(ToolError, match="ZeroDivisionError"):
        run("1 / 0")


def test_sees_no_host_file_variable_or_network(run, tmp_path, monkeypatch):
    (tmp_path / "private").write_text("hunter2")
    monkeypatch.setenv("PRIVATE", "hunter2")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for code in [
            f"open({str(tmp_path / 'private')!r}).read()",
            f"open({str(ROOT / 'README.md')!r}).read()",
            f"open({str(tmp_path / 'new')!r}, 'w')",
            "import os\nos.environ['PRIVATE']",
            f"import socket\nsocket.create_connection({listener.getsockname()!r})",
        ]:
            with pytest.raises(ToolError):
                run(code)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "code",
    ["while True: pass", "len('x' * 10**9)", "while True: print('x' * 999)", "['x' * 9999] * 99"],
)
def test_time_memory_and_output_are_limited(run, code):
    with pytest.raises(ToolError):
        run(code)


def test_cpython_has_the_user_s_packages():
    program("bwrap")
    code = "import fractions, yaml\nfractions.Fraction(yaml.safe_load('3'), 6)"
    assert asyncio.run(run_cpython()(code=code)) == "1/2"


def test_cpython_refuses_without_its_sandbox(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ToolError, match="bubblewrap is not installed"):
        asyncio.run(run_cpython()(code=f"open({str(tmp_path / 'ran')!r}, 'w')"))
    assert not (tmp_path / "ran").exists()
