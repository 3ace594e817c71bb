"""The official OpenAI client under a budget. The provider here is a fake, so this needs no key."""

import tempfile

import openai

import codexbudget
from ccxray_core.testing import FakeProvider

POLICY = """
billing = "metered"
defaults = { model = "gpt-6.1-sol", max_output_tokens = 500 }
pools.Daily.daily_tokens = 3_000
models."gpt-6.1-sol".pool = "Daily"
"""

with tempfile.TemporaryDirectory() as directory, FakeProvider(input_tokens=1_000) as provider:
    # For the real provider, leave this line out and pass your own key.
    policy = POLICY + f'providers.openai.base_url = "{provider.base_url}"'
    budget = codexbudget.Budget.create(directory, policy, api_key="sk-example")

    with budget.gateway() as gateway:
        client = openai.OpenAI(base_url=gateway.base_url, api_key=gateway.token)
        try:
            for _ in range(10):
                response = client.responses.create(model="gpt-6.1-sol", input="Say something.")
                print(response.output_text, f"{budget.usage().pool('Daily').remaining:,} tokens left")
        except openai.APIStatusError as refusal:
            print(f"Stopped with {refusal.status_code} {refusal.code}: {refusal.body['message']}")

    print(f"Refused attempts: {sum(record.phase == 'refused' for record in budget.report().recent)}")
