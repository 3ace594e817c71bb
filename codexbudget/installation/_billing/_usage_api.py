"""A client for OpenAI's Usage API. Its GET requests are the only use of the admin key."""

import re
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Annotated, Final, Literal
from urllib.parse import urlencode

import anyio
import attrs
import msgspec

from ccxray_core.relay import Request, UpstreamClient, UpstreamError, open_upstream_client
from ccxray_core.text import escape_for_display

from ...errors import Code, Refused
from .._credentials import ADMIN_PROVIDER

FREE_TIER: Final = "incentivized-tier"

_BUCKETS_PER_PAGE: Final = {"1m": 1440, "1d": 31}
_MAX_PAGES: Final = 200
_FETCH_TIMEOUT_SECONDS: Final = 60
_TokenCount = Annotated[int, msgspec.Meta(ge=0, le=10**14)]


class _Result(msgspec.Struct):
    """The API's usage for one model, service tier and key within a time bucket."""

    input_tokens: _TokenCount
    output_tokens: _TokenCount
    model: str | None = None
    service_tier: str | None = None
    api_key_id: str | None = None


class _Bucket(msgspec.Struct):
    """The API's results for one day or minute."""

    start_time: Annotated[int, msgspec.Meta(ge=0, le=10**11)]
    results: list[_Result]


class _Page(msgspec.Struct):
    """One page of the API's response."""

    data: list[_Bucket]
    has_more: bool
    next_page: str | None = None


@attrs.frozen(kw_only=True)
class UsageRow:
    """The usage of one model by one API key on one service tier, during one day or minute.

    Attributes:
        start_time: The start of the interval, in Unix seconds.
        model: The model's name, or `None` if it is not reported.
        tier: The service tier, or `None` if it is not reported.
        key_id: The id of the API key, or `None` if it is not reported.
        tokens: The sum of the input tokens, including cached ones, and the output tokens.
    """

    start_time: int
    model: str | None
    tier: str | None
    key_id: str | None
    tokens: int

    @property
    def is_free(self) -> bool:
        """Whether the usage was on OpenAI's free service tier."""
        return self.tier == FREE_TIER

    def match_model(self, model_names: Collection[str]) -> str | None:
        """Match this row's model, which the provider may report with a `-YYYY-MM-DD` snapshot suffix.

        Args:
            model_names: The names to match against.

        Returns:
            The name that equals `model` with or without the suffix, or `None` if there is none.
        """
        candidate_names = self.model, self.model and re.sub(r"-\d{4}-\d\d-\d\d$", "", self.model)
        return next((name for name in candidate_names if name in model_names), None)


@attrs.frozen
class UsageApiClient:
    """Fetches an organisation's completions usage. `open_usage_api` creates it."""

    _upstream: UpstreamClient
    _base_url: str
    _key: str = attrs.field(repr=False)

    async def fetch_rows(
        self, bucket_width: Literal["1m", "1d"], start_time: int, end_time: int | None = None
    ) -> list[UsageRow]:
        """Fetch every page of usage from `start_time` to `end_time`, both in Unix seconds.

        Raises:
            Refused: A request failed, or the page limit or timeout was reached. A partial result is never
                returned, because it could omit a paid row.
        """
        query: dict[str, object] = {
            "start_time": start_time,
            **({} if end_time is None else {"end_time": end_time}),
            "bucket_width": bucket_width,
            "limit": _BUCKETS_PER_PAGE[bucket_width],
            "group_by[]": ("model", "service_tier", "api_key_id"),
        }
        rows: list[UsageRow] = []
        with anyio.move_on_after(_FETCH_TIMEOUT_SECONDS):
            for _ in range(_MAX_PAGES):
                page = await self._fetch_page(urlencode(query, doseq=True))
                rows += [
                    _build_usage_row(bucket, result) for bucket in page.data for result in bucket.results
                ]
                if not page.has_more:
                    return rows
                if not page.next_page:
                    break
                query["page"] = page.next_page
        raise _build_api_error(
            f"did not reach its last page (within {_MAX_PAGES} pages and {_FETCH_TIMEOUT_SECONDS} s)"
        )

    async def _fetch_page(self, query: str) -> _Page:
        url = f"{self._base_url}/organization/usage/completions?{query}"
        try:
            response = await self._upstream.fetch_response(
                Request("GET", url, {"authorization": f"Bearer {self._key}"})
            )
        except UpstreamError as error:
            raise _build_api_error(f"did not respond: {error}") from error
        # Omit the response body from these errors, because it can contain the key.
        if response.status in (401, 403):
            next_step = (
                f"Store an admin key that may read usage, with `codex-api credentials set {ADMIN_PROVIDER}`."
            )
            raise _build_api_error(f"rejected the admin key (HTTP {response.status})", next_step)
        if response.status != 200:
            raise _build_api_error(f"returned HTTP {response.status}")
        try:
            return msgspec.json.decode(response.body, type=_Page)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise _build_api_error(
                f"returned a response in an unexpected format ({escape_for_display(error)})"
            ) from error


@asynccontextmanager
async def open_usage_api(base_url: str, admin_key: str) -> AsyncIterator[UsageApiClient]:
    """Yield a Usage API client for `base_url`, and close its connections on exit."""
    async with open_upstream_client() as upstream:
        yield UsageApiClient(upstream, base_url, admin_key)


def _build_usage_row(bucket: _Bucket, result: _Result) -> UsageRow:
    names = result.model, result.service_tier, result.api_key_id
    model, tier, key_id = (name and escape_for_display(name, 120) for name in names)
    tokens = result.input_tokens + result.output_tokens
    return UsageRow(start_time=bucket.start_time, model=model, tier=tier, key_id=key_id, tokens=tokens)


def _build_api_error(description: str, next_step: str | None = None) -> Refused:
    return Refused(Code.USAGE_API_FAILED, f"OpenAI's Usage API {description}.", next_step)
