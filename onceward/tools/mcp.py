"""Users list an MCP server among their tools, so they find it here."""

from onceward.toolkit.mcp import MCP

__all__ = ["MCP"]
