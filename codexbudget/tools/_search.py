"""Web search and page extraction through Tavily, Exa and Brave.

Each call is debited before it is sent. It is never retried, and never falls back to another provider.
"""

import html
import json
from typing import Any, Final
from urllib.parse import urlencode

import anyio

from ccxray_core.relay import Request, UpstreamClient, UpstreamError, open_upstream_client
from ccxray_core.text import escape_for_display
from ccxray_core.wire import parse_json_object

from ..errors import Code, Refused
from ._fetch import parse_https_url
from ._search_quota import MAX_FREE_CALLS, SearchQuota

_ORIGINS: Final = {
    "tavily": "https://api.tavily.com",
    "exa": "https://api.exa.ai",
    "brave": "https://api.search.brave.com",
}
_TIMEOUT_SECONDS: Final = 45
_MAX_QUERY_CHARS: Final = 400
_MAX_QUERY_WORDS: Final = 50
_MAX_RESULTS: Final = 5
_EXA_MAX_COST_USD: Final = 0.02
# These statuses mean that the provider rejected the call, so it cost nothing.
_UNBILLED_STATUSES: Final = (400, 401, 402, 403, 422, 429, 432, 433)


async def search_web(
    search_quota: SearchQuota, text: str, *, extract: bool = False, origin: str | None = None
) -> str:
    """Search the web, or extract the text of one page, using one call of a free quota.

    Args:
        search_quota: The provider, API key and quota to use.
        text: A query of 1 to 50 words and at most 400 characters, or an HTTPS URL if `extract` is set.
        extract: Whether to extract the page at `text`. Brave does not support this.
        origin: The API's origin, or None for the provider's default.

    Returns:
        Up to five results as text, the page's text, or `No result.`

    Raises:
        Refused: `text` is invalid, the quota allows no call, the call failed, or the provider did not confirm
            its cost. In the last case the debit stays unconfirmed, which blocks further calls.
    """
    provider, origin = search_quota.provider, (origin or _ORIGINS[search_quota.provider]).rstrip("/")
    if extract:
        text = str(parse_https_url(text))
    elif len(text) > _MAX_QUERY_CHARS:
        message = f"The query must have at most {_MAX_QUERY_CHARS} characters, got {len(text):,}."
        raise Refused(Code.BAD_ARGUMENT, message, "Shorten the query.")
    elif not 0 < (word_count := len(text.split())) <= _MAX_QUERY_WORDS:
        message = f"The query must have 1 to {_MAX_QUERY_WORDS} words, got {word_count}."
        raise Refused(Code.BAD_ARGUMENT, message, "Change the query.")
    request = _build_request(provider, origin, search_quota.api_key, text, extract)
    await anyio.to_thread.run_sync(search_quota.get_remaining_calls)
    async with open_upstream_client() as upstream:
        if provider == "tavily" and not await anyio.to_thread.run_sync(search_quota.has_recent_credit):
            _, usage = await _send_request(upstream, Request("GET", f"{origin}/usage", request.headers))
            await anyio.to_thread.run_sync(search_quota.record_credit, _parse_tavily_credit(usage))
        await anyio.to_thread.run_sync(search_quota.debit_call)
        status, response_body = await _send_request(upstream, request)
    if (
        status is not None
        and status not in _UNBILLED_STATUSES
        and not (status == 200 and _is_cost_within_debit(provider, response_body))
    ):
        raise Refused(Code.SEARCH_UNCERTAIN, f"{provider} did not confirm what the call cost.")
    await anyio.to_thread.run_sync(search_quota.confirm_debits)
    if status != 200:
        next_step = f"The owner can replace the key with `codex-api credentials set {provider}`."
        message = f"{provider} returned HTTP {status}." if status else f"{provider} did not respond."
        raise Refused(Code.TOOL_FAILED, message, next_step if status == 401 else None)
    results = (
        _get_nested(response_body, "web", "results") if provider == "brave" else response_body.get("results")
    )
    result_text = "\n\n".join(filter(None, map(_format_result, _to_list(results))))
    if extract and not result_text:
        # Tavily and Exa return HTTP 200 for a failed page, and list its error separately from the results.
        failures = [*_to_list(response_body.get("failed_results")), *_to_list(response_body.get("statuses"))]
        reasons = (
            _get_nested(failure, "error", "tag") or _get_nested(failure, "error") for failure in failures
        )
        reason = escape_for_display(next(filter(None, reasons), "no reason was reported"))
        raise Refused(Code.TOOL_FAILED, f"{provider} could not read the page: {reason}.")
    return (html.unescape(result_text) if provider == "brave" else result_text) or "No result."


def _format_result(result: object) -> str:
    """Join the title, URL and text fields of one search `result`, from any provider."""
    fields = ("title", "url", "content", "raw_content", "description", "highlights", "text")
    return "\n".join(str(part) for name in fields for part in _to_list(_get_nested(result, name)))


def _to_list(value: Any) -> list[Any]:
    """Return `value` if it is a list, an empty list if it is falsy, or else `[value]`."""
    return value if isinstance(value, list) else [value] if value else []


def _build_request(provider: str, origin: str, api_key: str, text: str, extract: bool) -> Request:
    """Build the search or extract request for `provider`. Raise `Refused` for an extract on Brave."""
    body: dict[str, Any]
    if provider == "brave":
        if extract:
            raise Refused(Code.TOOL_FAILED, "Brave cannot extract a page.", "Use fetch.")
        query = {"q": text, "count": _MAX_RESULTS, "result_filter": "web", "text_decorations": "false"}
        url = f"{origin}/res/v1/web/search?{urlencode(query)}"
        return Request("GET", url, {"x-subscription-token": api_key, "accept": "application/json"})
    if provider == "tavily":
        headers, path = {"authorization": f"Bearer {api_key}"}, "extract" if extract else "search"
        body = {"urls": [text]} if extract else {"query": text, "max_results": _MAX_RESULTS}
        body |= {f"{path}_depth": "basic", "include_usage": True}
    else:
        headers, path = {"x-api-key": api_key}, "contents" if extract else "search"
        body = {"query": text, "type": "auto", "numResults": _MAX_RESULTS, "contents": {"highlights": True}}
        body = {"urls": [text], "text": True} if extract else body
    return Request(
        "POST", f"{origin}/{path}", headers | {"content-type": "application/json"}, json.dumps(body).encode()
    )


async def _send_request(upstream: UpstreamClient, request: Request) -> tuple[int | None, dict[str, Any]]:
    """Send `request`, and return the HTTP status and the JSON body.

    The status is None if the request was certainly not sent, and 0 if it may have been sent but there was no
    response.
    """
    try:
        with anyio.fail_after(_TIMEOUT_SECONDS):
            response = await upstream.fetch_response(request)
    except UpstreamError as error:
        return 0 if error.was_sent else None, {}
    except TimeoutError:
        return 0, {}
    return response.status, dict(parse_json_object(response.body))


def _parse_tavily_credit(usage: dict[str, Any]) -> int:
    """Return the free calls remaining in Tavily's `usage`. Refuse a paid or exhausted plan."""
    plan_usage, plan_limit, paid_usage = (
        _get_nested(usage, "account", name) for name in ("plan_usage", "plan_limit", "paygo_usage")
    )
    if not (
        type(plan_usage) is type(plan_limit) is int
        and plan_limit <= MAX_FREE_CALLS["tavily"]
        and paid_usage == 0
    ):
        next_step = "Check the key and the plan at Tavily."
        raise Refused(
            Code.SEARCH_UNVERIFIED, "Tavily did not report a free plan with no paid use.", next_step
        )
    if plan_usage >= plan_limit:
        raise Refused(Code.SEARCH_EXHAUSTED, "Tavily reports no free credit.")
    return int(plan_limit - plan_usage)


def _is_cost_within_debit(provider: str, response_body: dict[str, Any]) -> bool:
    """Return whether `response_body` reports a cost that one debit covers. It is always true for Brave."""
    if provider == "exa":
        cost = _get_nested(response_body, "costDollars", "total")
        return isinstance(cost, int | float) and 0 <= cost <= _EXA_MAX_COST_USD
    return provider == "brave" or _get_nested(response_body, "usage", "credits") in (0, 1)


def _get_nested(value: Any, *path: str) -> Any:
    """Return the value at the key `path` in nested dicts, or None if a key is missing."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value
