"""The docs' samples run, and their lists and links are true."""

import re
import sys
import types

import pytest

from onceward.cli.parser import COMMANDS
from onceward.runtime.settings import Settings
from onceward.testing import ScriptedModel, call
from tests.support import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def samples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def load(page, monkeypatch):
    module = types.ModuleType("sample")
    monkeypatch.setitem(sys.modules, "sample", module)
    for sample in samples(page):
        exec(sample, vars(module))
    return module


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_load_and_links_lead_somewhere(page, monkeypatch):
    load(page, monkeypatch)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists(), target
        if anchor:
            assert f"#-{anchor}\n" in (page.parent / target).read_text().lower().replace(" ", "-")


def test_the_readme_s_agent(onceward, monkeypatch):
    assert len(samples("README.md")[0].splitlines()) <= 15
    script = [call("get_order", order_id="A-1"), call("send_email", to="a", text="b"), "Sent."]
    run = onceward.start(load("README.md", monkeypatch).agent, "Go.", script)
    run.approve("send_email")
    assert run.result().answer == "Sent." and [entry["outcome"] for entry in run.calls] == [
        "ok",
        "ok",
    ]


def test_the_client_samples(onceward, monkeypatch):
    answer = '{"name": "Oslo", "people": 7}'
    monkeypatch.setenv("OPENAI_BASE_URL", onceward.enter(ScriptedModel(lambda _: answer)).url)
    models = load("docs/models.md", monkeypatch)
    client = onceward.serve(models.agent)
    assert onceward.wait(models.largest_city(client)).name == "Oslo"
    assert onceward.wait(load("docs/conversations.md", monkeypatch).talk(client)) == answer


def test_the_testing_page_passes_in_a_user_s_project(processes):
    (processes.folder / "test_mine.py").write_text(samples("docs/testing.md")[0])
    done = processes.run(sys.executable, "-m", "pytest", "-q")
    assert "4 passed" in done.stdout, done.stdout


def test_the_reference_lists_every_command_and_setting():
    text = (ROOT / "docs" / "reference.md").read_text()
    for name, (_, summary, options) in COMMANDS.items():
        [row] = re.findall(rf"^\| `{name}\b[^.].*", text.partition("## Settings")[0], re.MULTILINE)
        assert summary in row.lower() and all(
            o in row for o in options.split() if o.startswith("--")
        )
    assert all(f"`ONCEWARD_{name.upper()}`" in text for name in Settings.model_fields)
