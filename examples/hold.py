"""Reserve tokens for requests that you send yourself, from concurrent async code."""

import asyncio
import tempfile

import codexbudget
from codexbudget.policy import template


async def call_model(max_output_tokens):
    await asyncio.sleep(0.01)
    return codexbudget.Usage(input_tokens=1_200, output_tokens=min(300, max_output_tokens))


async def run_job(budget):
    try:
        async with budget.hold("gpt-6.1-sol", input_tokens=1_200, max_output_tokens=800) as hold:
            hold.settle(await call_model(hold.max_output_tokens))
    except codexbudget.Refused as refusal:
        return refusal.code
    return "done"


async def main():
    with tempfile.TemporaryDirectory() as directory:
        budget = codexbudget.Budget.create(directory, template(billing="metered", daily_tokens=10_000))
        results = await asyncio.gather(*(run_job(budget) for _ in range(10)))
        print(f"{results.count('done')} done, {results.count('pool_exhausted')} refused")
        print(f"{budget.usage().pool('Daily').settled:,} of 9,500 tokens used")


asyncio.run(main())
