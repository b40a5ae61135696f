"""Starting, following and steering runs. The commands are built on this."""

from onceward.client.client import Client
from onceward.client.entries import Event
from onceward.client.run import Result, Run

__all__ = ["Client", "Event", "Result", "Run"]
