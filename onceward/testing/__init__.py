"""Test your own agent on a real Temporal server, with a scripted model."""

from typing import TYPE_CHECKING

from onceward.core import lazy

if TYPE_CHECKING:
    from onceward.testing.kit import Kit as Kit
    from onceward.testing.kit import Scenario as Scenario
    from onceward.testing.scripted import Raw as Raw
    from onceward.testing.scripted import ScriptedModel as ScriptedModel
    from onceward.testing.scripted import call as call

# Loaded on first use: pytest imports this package in every project that has Onceward installed.
_HOMES = {
    "Kit": "kit",
    "Scenario": "kit",
    "Raw": "scripted",
    "ScriptedModel": "scripted",
    "call": "scripted",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:
    __getattr__ = lazy.exports(__name__, _HOMES)
