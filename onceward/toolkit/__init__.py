"""How a function, a schema or an MCP server becomes a tool."""
