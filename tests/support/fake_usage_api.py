"""A fake provider with OpenAI's Usage API, which reports the provider's bill.

The query parameters and the responses are checked against the types of OpenAI's own SDK.
"""

from collections import defaultdict
from contextlib import contextmanager

from aiohttp import web
from openai.types.admin.organization import UsageCompletionsParams, UsageCompletionsResponse
from pydantic import TypeAdapter

from ccxray_core.testing import FakeProvider
from policies import KEY, MODEL

ADMIN_KEY = "sk-admin-test-0123456789"
FREE_TIER = "incentivized-tier"


class FakeUsageApi(FakeProvider):
    """A fake provider that bills requests on `tier`, and publishes each row after `lag_seconds`."""

    def __init__(self, clock):
        super().__init__(input_tokens=1_000, api_key=KEY, clock=clock)
        self.tier, self.lag_seconds = FREE_TIER, 0
        self.usage_events, self.usage_requests = [], []
        self.response_handler = None
        """If set, an async function that receives the page and returns the response to send instead."""

    def add_usage(self, tokens, *, model=MODEL, tier=FREE_TIER, key="key_other", ago=0):
        """Add usage that occurred `ago` seconds before now, by default with another API key."""
        self.usage_events.append((self.clock.now() - ago, model, tier, key, tokens))

    def _execute_next_step(self, request):
        step, response = super()._execute_next_step(request)
        tokens = self.bill[-1].input_tokens + self.bill[-1].output_tokens if self.bill else 0
        self.add_usage(tokens, model=f"{request.body['model']}-2026-09-30", tier=self.tier, key="key_ours")
        return step, response

    async def _handle_request(self, http_request):
        if "/organization/" not in http_request.path:
            return await super()._handle_request(http_request)
        self.usage_requests.append(
            (http_request.method, http_request.path, http_request.headers["authorization"])
        )
        if http_request.headers["authorization"] != f"Bearer {ADMIN_KEY}":
            return self._build_error_response(401, f"Incorrect key: {http_request.headers['authorization']}")
        query = {
            name.removesuffix("[]"): http_request.query.getall(name) if "[]" in name else value
            for name, value in http_request.query.items()
        }
        assert query.keys() <= UsageCompletionsParams.__annotations__.keys()
        page = self._build_page(TypeAdapter(UsageCompletionsParams).validate_python(query))
        UsageCompletionsResponse.model_validate(page)
        return await self.response_handler(page) if self.response_handler else web.json_response(page)

    def _build_page(self, query):
        """Return one bucket, whatever `limit` is, so that any query for several buckets is paged."""
        bucket_seconds, max_limit = {"1m": (60, 1440), "1d": (86_400, 31)}[query["bucket_width"]]
        assert query["limit"] <= max_limit
        start, now = int(query.get("page", query["start_time"])), self.clock.now()
        tokens_by_group = defaultdict(int)
        for timestamp, *group, tokens in self.usage_events:
            if start <= timestamp < start + bucket_seconds and timestamp + self.lag_seconds <= now:
                tokens_by_group[tuple(group)] += tokens
        results = [
            {
                "object": "organization.usage.completions.result",
                "input_tokens": tokens - 1,
                "input_cached_tokens": tokens // 2,
                "output_tokens": 1,
                "num_model_requests": 1,
                **{
                    name: value if name in query["group_by"] else None
                    for name, value in zip(("model", "service_tier", "api_key_id"), group, strict=True)
                },
            }
            for group, tokens in tokens_by_group.items()
        ]
        has_more = start + bucket_seconds < query.get("end_time", now + 1)
        bucket = {
            "object": "bucket",
            "start_time": start,
            "end_time": start + bucket_seconds,
            "results": results,
        }
        return {
            "object": "page",
            "data": [bucket],
            "has_more": has_more,
            "next_page": str(start + bucket_seconds) if has_more else None,
        }


@contextmanager
def serve_usage_api(clock):
    """Run a `FakeUsageApi`, and check on exit that the admin key was used only to read usage."""
    with FakeUsageApi(clock) as usage_api:
        yield usage_api
    assert {(method, path) for method, path, _ in usage_api.usage_requests} <= {
        ("GET", "/v1/organization/usage/completions")
    }
    assert ADMIN_KEY not in repr(usage_api.received)
