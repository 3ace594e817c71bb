"""The implementation of the `reviewed` MCP server's tools.

`search_files` and `call_host_tool` run in the sandbox. API keys and outbound connections stay on the host.
"""

lazy from ._fetch import Resolver, fetch_page as fetch_page, is_public_address as is_public_address
lazy from ._guest_client import call_host_tool, search_files
lazy from ._output_filter import FilteredOutput, read_output, remove_output, run_command
lazy from ._search import search_web as search_web
lazy from ._search_quota import SearchQuota

__all__ = [
    "FilteredOutput",
    "Resolver",
    "SearchQuota",
    "call_host_tool",
    "read_output",
    "remove_output",
    "run_command",
    "search_files",
]
