"""The MCP server `reviewed`, which Codex starts inside the sandbox."""
