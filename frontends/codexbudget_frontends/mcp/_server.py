"""The MCP server that offers the reviewed tools, built on the official SDK.

Each tool's name, parameters and docstring are sent to the model.
"""

from collections.abc import Callable

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from codexbudget import BudgetError
from codexbudget.tools import call_host_tool, search_files

server = MCPServer("reviewed", log_level="ERROR")
tool = server.tool(structured_output=False)


def _call_tool(function: Callable[..., str], *arguments: str) -> str:
    """Return `function(*arguments)`, translating `BudgetError` to the SDK's `ToolError`."""
    try:
        return function(*arguments)
    except BudgetError as error:
        raise ToolError(str(error)) from error


@tool
def files_search(query: str) -> str:
    """Find literal text in the project's files. Returns up to 100 lines."""
    return _call_tool(search_files, query)


@tool
def fetch(url: str) -> str:
    """Read a page on an approved HTTPS host, as Markdown."""
    return _call_tool(call_host_tool, "fetch", url)


@tool
def search(query: str) -> str:
    """Search the web. Each call counts against a small monthly quota."""
    return _call_tool(call_host_tool, "search", query)


@tool
def extract(url: str) -> str:
    """Have the search provider read any public page. It uses the same quota as search."""
    return _call_tool(call_host_tool, "extract", url)


@tool
def status() -> str:
    """Show today's remaining tokens, the hosts that fetch may read, and whether search is ready."""
    return _call_tool(call_host_tool, "status")


if __name__ == "__main__":
    server.run()
