"""Temporal's workflow sandbox, made cheap. It runs the workflow modules afresh for every run."""

import sys
from dataclasses import replace
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from temporalio.worker import WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

import onceward.workflows.agent
import onceward.workflows.limiter  # noqa: F401


class _CompiledOnce(MetaPathFinder, Loader):
    """Otherwise each run reads the files again, which also mixes in any newly installed version,
    and compiles them again wherever bytecode is not written."""

    def __init__(self) -> None:
        self._modules: dict[str, tuple[Any, CodeType]] = {}
        for name, module in list(sys.modules.items()):
            if name == "onceward" or name.startswith("onceward.workflows"):
                spec: Any = module.__spec__
                if code := SourceFileLoader(name, spec.origin).get_code(name):
                    self._modules[name] = (spec, code)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        original = self._modules[name][0]
        spec = ModuleSpec(name, self, origin=original.origin)
        spec.submodule_search_locations = original.submodule_search_locations
        return spec

    def exec_module(self, module: ModuleType) -> None:
        exec(self._modules[module.__name__][1], vars(module))


sys.meta_path.insert(0, _CompiledOnce())


def passing_the_core(runner: WorkflowRunner | None) -> WorkflowRunner:
    """`core` is pure and holds no state, so runs can share it."""
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    restrictions = runner.restrictions.with_passthrough_modules("onceward.core")
    return replace(runner, restrictions=restrictions)
