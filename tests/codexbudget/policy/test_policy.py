"""Parsing, validation, comparison and serialization of a policy."""

from datetime import date

import pytest

from codexbudget import PolicyError, parse_policy
from codexbudget.policy import (
    MAX_POLICY_BYTES,
    Change,
    changes,
    decode_policy,
    deserialize_policy,
    digest,
    serialize_policy,
    template,
)
from policies import MODEL, build_policy_text

TEMPLATE = template()
BASE_URL_TEMPLATE = TEMPLATE + '[providers.openai]\nbase_url = "{}"\n'


def test_parse_policy_applies_defaults_when_only_required_keys_are_set():
    policy = parse_policy('defaults.model = "m"\npools.P.daily_tokens = 101\nmodels.m.pool = "P"')
    assert (policy.billing, policy.defaults.service_tier, policy.warning_percent) == (
        "free-only",
        "standard",
        90,
    )
    assert (
        policy.get_pool_ceiling("P"),
        policy.get_max_output_tokens("m"),
        policy.get_min_output_tokens("m"),
    ) == (95, 16_384, 4_096)


def test_min_output_tokens_equals_cap_when_cap_is_below_default_minimum():
    policy = parse_policy(TEMPLATE.replace("min_output_tokens = 4_096", "").replace("16_384", "500"))
    assert policy.get_min_output_tokens(MODEL) == 500


def test_legacy_preset_has_five_models_in_two_pools():
    policy = parse_policy(template("legacy-five"))
    assert (policy.get_pool_ceiling("A"), policy.get_pool_ceiling("B"), len(policy.models)) == (
        237_500,
        2_375_000,
        5,
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEMPLATE,
        TEMPLATE.replace("\n", "\r\n"),
        TEMPLATE.rstrip(),
        "\n\n" + TEMPLATE + "\n\n# a comment\n",
        TEMPLATE.replace('"medium"', '"Medium"').replace('pool = "Daily"', 'pool = "daily"'),
        TEMPLATE.replace("warning_percent = 90\n", ""),
    ],
)
def test_digest_ignores_bom_line_endings_comments_and_letter_case(text):
    assert digest(parse_policy(text.encode())) == digest(parse_policy(TEMPLATE))


@pytest.mark.parametrize(
    ("text", "key", "suggestion"),
    [
        (
            TEMPLATE.replace("daily_tokens =", "daily_token ="),
            "pools.Daily.daily_token",
            "mean daily_tokens?",
        ),
        (TEMPLATE.replace("[pools.", "[pool."), "pool is not", "mean pools?"),
        (TEMPLATE + "[limits]\ndaily = 5", "limits", "Use one of"),
        (
            TEMPLATE.replace('[models."gpt-6.1-sol"]', "[models.gpt-6.1-sol]"),
            "1-sol",
            '[models."gpt-6.1-sol"]',
        ),
        (TEMPLATE.replace("100_000", '"100000"'), "pools.Daily.daily_tokens", "no quotes"),
        (TEMPLATE.replace("100_000", "1e5"), "pools.Daily.daily_tokens", "must be an integer"),
        (TEMPLATE.replace("100_000", "true"), "pools.Daily.daily_tokens", "must be an integer"),
        (TEMPLATE.replace("100_000", "-5"), "pools.Daily.daily_tokens", "from 1 to"),
        (TEMPLATE.replace("100_000", "100,000"), "line 18", "100_000"),
        (TEMPLATE.replace("daily_tokens = 100_000", ""), "pools.Daily.daily_tokens is missing", "Add it"),
        (TEMPLATE.replace("margin_percent = 5", "margin_percent = 100"), "safety_margin_percent", "0 to 50"),
        (TEMPLATE.replace('tier = "standard"', 'tier = "auto"'), "defaults.service_tier", "standard, fast"),
        (TEMPLATE.replace('tier = "standard"', 'tier = "fast"'), "defaults.service_tier", '"metered"'),
        (TEMPLATE.replace("4_096", "20_000"), "defaults.min_output_tokens", "to 16,384"),
        (
            TEMPLATE.replace('model = "gpt-6.1-sol"', 'model = "gpt-6.1-so"'),
            "defaults.model",
            "mean gpt-6.1-sol?",
        ),
        (TEMPLATE.replace('pool = "Daily"', 'pool = "Dayly"'), 'models."gpt-6.1-sol".pool', "mean Daily?"),
        (TEMPLATE + 'reasoning_efforts = "low"', "reasoning_efforts", '["low"'),
        (TEMPLATE + 'reasoning_efforts = ["hihg"]', "reasoning_efforts", "mean high?"),
        (TEMPLATE + "input_usd_per_million = nan", "input_usd_per_million", "from 0"),
        (TEMPLATE + "[pools.Spare]\ndaily_tokens = 5", "pools.Spare has no model", "remove the pool"),
        (TEMPLATE.replace("Selected models", "\\u001b[2J"), "pools.Daily.label", "U+001B"),
        ("defaults = 5\npools = []\nmodels = {}", "defaults must be a table", "[this]"),
        (BASE_URL_TEMPLATE.format("http://example.test/v1"), "providers.openai.base_url", "Use https"),
        (
            BASE_URL_TEMPLATE.format("http://127.0.0.1.example.test/v1"),
            "providers.openai.base_url",
            "Use https",
        ),
        (
            BASE_URL_TEMPLATE.format("https://user:pw@example.test/v1"),
            "providers.openai.base_url",
            "Write it like",
        ),
        (BASE_URL_TEMPLATE.format("https://example.test"), "providers.openai.base_url", "example.test/v1"),
        (TEMPLATE.encode("utf-16"), "not valid UTF-8", "Save it as UTF-8"),
        (TEMPLATE + "# \ud800", "not valid UTF-8", "Save it as UTF-8"),
        ("a = " + "[" * 5000, "not valid TOML", "each key once"),
        ("#" * (MAX_POLICY_BYTES + 1), "is over", "policy file"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_parse_policy_error_names_file_key_and_suggestion(text, key, suggestion):
    with pytest.raises(PolicyError) as error_info:
        parse_policy(text, "mine.toml")
    message = str(error_info.value)
    assert message.startswith("mine.toml")
    assert key in message
    assert suggestion in message
    assert message.isprintable()


def test_changed_setting_is_listed_and_alters_digest():
    before, after = parse_policy(build_policy_text()), parse_policy(build_policy_text(daily_tokens=7))
    assert changes(before, after) == [Change("pools.Daily.daily_tokens", "10000", "7")]
    assert digest(before) != digest(after)


def test_serialized_policy_deserializes_to_equal_policy():
    policy = parse_policy(
        build_policy_text(
            model={"input_usd_per_million": 2.5, "output_usd_per_million": 10, "reasoning_efforts": ["LOW"]},
            spending={"daily_usd": 0.1, "prices_valid_until": date(2027, 3, 31)},
            sandbox={"env": {"PORT": "3000"}, "apt_packages": ["make"]},
        )
    )
    assert deserialize_policy(serialize_policy(policy)) == policy


def test_decode_policy_removes_bom_and_keeps_line_endings():
    assert decode_policy(b"\xef\xbb\xbfa = 1\r\n") == "a = 1\r\n"


def test_parse_policy_accepts_text_with_bom():
    assert parse_policy("\ufeff" + TEMPLATE) == parse_policy(TEMPLATE)


def test_parse_policy_rejects_input_price_without_output_price():
    with pytest.raises(PolicyError, match="output_usd_per_million is missing"):
        parse_policy(build_policy_text(model={"input_usd_per_million": 2}))


def test_parse_policy_rejects_repeated_calls_of_one():
    with pytest.raises(PolicyError, match="repeated_calls cannot be 1"):
        parse_policy(build_policy_text(controls={"repeated_calls": 1}))


@pytest.mark.parametrize(
    ("reported_model", "provider", "expected"),
    [
        pytest.param("gpt-6-mini", "openai", "gpt-6-mini", id="exact name"),
        pytest.param("gpt-6-mini-2027-01-01", "openai", "gpt-6-mini", id="longest prefix"),
        pytest.param("gpt-6-minimal", "openai", "gpt-6", id="prefix ends at a hyphen"),
        pytest.param(None, "openai", MODEL, id="default model"),
        pytest.param("unknown", "anthropic", "claude-a", id="first model of the provider"),
        pytest.param(None, "xai", MODEL, id="provider without a model"),
        pytest.param(None, None, MODEL, id="unknown provider"),
    ],
)
def test_resolve_model_name_prefers_longest_prefix_then_provider_default(reported_model, provider, expected):
    models = {name: {"pool": "Daily"} for name in ("gpt-6", "gpt-6-mini", MODEL)}
    models |= {name: {"pool": "Daily", "provider": "anthropic"} for name in ("claude-a", "claude-b")}
    policy = parse_policy(build_policy_text(models=models))
    assert policy.resolve_model_name(reported_model, provider) == expected
