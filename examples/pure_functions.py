"""The policy, the budget arithmetic and the wire parser, with no files, sockets or clock."""

from datetime import date

import ccxray_core
from codexbudget import parse_policy
from codexbudget.budget import Ask, Charge, balances, decide, policy_limits
from codexbudget.policy import template

policy = parse_policy(template())
today = date(2027, 1, 2)
charges = [Charge(today, "Daily", "gpt-6.1-sol", "settled", 70_000)]
(daily,) = balances(policy_limits(policy), charges, today)
print(f"{daily.remaining:,} left")

for input_tokens in (5_000, 15_000, 24_000):
    ask = Ask(input_tokens=input_tokens, max_output_tokens=16_384, min_output_tokens=4_096)
    decision = decide(ask, [daily], may_wait=True)
    print(input_tokens, type(decision).__name__, getattr(decision, "max_output_tokens", ""))

turn = ccxray_core.wire.parse_response(
    b"""{"status": "completed",
         "output": [{"type": "function_call", "call_id": "c1", "name": "search", "arguments": "{}"}],
         "usage": {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 900},
                   "output_tokens": 50}}"""
)
print(
    f"{turn.usage.input_tokens} fresh, {turn.usage.cache_read_tokens} cached; calls {turn.tool_calls[0].name}"
)
