"""Rate cards from the price catalog, the cost of usage, and the invalidation of cached rates."""

import json
import sys
from datetime import UTC, datetime
from decimal import Decimal

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from ccxray_core.analysis import Cost
from ccxray_core.prices import (
    Rates,
    apply_regional_surcharge,
    deserialize_rate_card,
    get_catalog_signature,
    library_card,
    price_of,
    serialize_rate_card,
    standard_tier,
)
from turns import SONNET, START, build_turn, build_usage, record_turns

MILLION = 1_000_000


def compute_usd(model, usage, tier=None, **options):
    """Return the cost in dollars and whether it is an estimate, or None if `usage` is unpriced."""
    price = price_of(library_card(model, standard_tier(tier)), usage, **{"at": START, **options})
    return price and (Decimal(price.nano_usd) / 10**9, price.is_estimate)


def test_price_matches_genai_prices_for_every_model_at_band_boundaries():
    comparison_count = 0
    for provider in (
        candidate for candidate in get_snapshot().providers if candidate.id in ("openai", "anthropic", "x-ai")
    ):
        for model in (model for model in provider.models if provider.find_model(model.id) is model):
            for context in (5_000, 199_999, 200_000, 200_001, 272_000, 272_001):
                if actual := compute_usd(model.id, build_usage(context - 3_000, 500, 2_000, 1_000)):
                    library_usage = genai_prices.Usage(
                        input_tokens=context,
                        output_tokens=500,
                        cache_read_tokens=2_000,
                        cache_write_tokens=1_000,
                    )
                    total = model.calc_price(
                        library_usage, provider, genai_request_timestamp=datetime.fromtimestamp(START, UTC)
                    )
                    assert abs(actual[0] - total.total_price) < Decimal("1e-9"), model.id
                    comparison_count += 1
    assert comparison_count > 500


def test_cache_write_price_depends_on_lifetime():
    input_usd = compute_usd("claude-opus-5-6", build_usage(MILLION, 0))[0]
    assert compute_usd("claude-opus-5-6", build_usage(0, 0, 0, MILLION, cache_write_1h_tokens=MILLION)) == (
        2 * input_usd,
        False,
    )
    assert compute_usd("claude-opus-5-6", build_usage(0, 0, 0, MILLION, cache_write_1h_tokens=0)) == (
        input_usd * 5 / 4,
        False,
    )
    assert compute_usd("claude-opus-5-6", build_usage(0, 0, 0, MILLION))[1], (
        "the rate is an estimate if the lifetime is unreported"
    )


def test_price_follows_service_tier_and_is_none_when_unlisted():
    standard_usd = compute_usd("gpt-6.1-sol", build_usage(), "default")[0]
    assert (
        compute_usd("gpt-6.1-sol", build_usage(), "priority")
        == compute_usd("gpt-6.1-sol", build_usage(), "fast")
        == (2 * standard_usd, False)
    )
    assert compute_usd("gpt-6.1-sol", build_usage(), "flex") == (standard_usd / 2, False)
    assert compute_usd("gpt-6.1-sol", build_usage(), "fast", at=START - 10**8) == (2 * standard_usd, True)
    assert compute_usd("gpt-6.1-sol", build_usage(), "a-new-tier") is None
    assert compute_usd("a-new-model", build_usage()) is None


def test_price_of_summed_responses_uses_band_of_mean_context():
    single_usd = compute_usd("grok-4.6", build_usage(50_000, 100))[0]
    assert compute_usd("grok-4.6", build_usage(500_000, 1_000), responses=10) == (10 * single_usd, True)


def test_user_prices_override_catalog_and_reprice_stored_turns(history):
    record_turns(
        history,
        build_turn("a", model="Mine-1", usage=build_usage(MILLION, 0)),
        build_turn("b", model="mine-1", service_tier="flex"),
    )
    record_turns(history, build_turn("c", usage=build_usage(100_000, 0)))
    assert str(history.totals().cost) == "$0.30+"
    text = f'[prices.mine-1]\ninput = 2.5\noutput = 9\n\n[prices."{SONNET}"]\ninput = 1\noutput = 1\n'
    history.settings_path.write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    assert str(history.totals().cost) == "$2.60+"
    history.settings_path.unlink()
    assert history.totals().cost.usd == Decimal("0.3")


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        (Cost(unpriced_turns=3), "—"),
        (Cost(0, 1), "$0.00"),
        (Cost(1_000, 1), "<$0.01"),
        (Cost(19_580_000_000, 100, 10**9, 9), "$19.58"),
        (Cost(19_580_000_000, 100, 10**9, 10), "~$19.58"),
        (Cost(19_580_000_000, 100, 2 * 10**9, 1, 1), "~$19.58+"),
        (Cost(19_580_000_000, 100, 10**10, 1), "~$20"),
        (Cost(1_234 * 10**9, 1, 1_234 * 10**9, 1), "~$1,200"),
    ],
)
def test_cost_text_marks_estimates_and_lower_bounds(cost, expected):
    assert str(cost) == expected


def test_rates_and_price_cannot_be_indexed_or_concatenated():
    rates = Rates(1, 2, 3, 4)
    for value in (rates, price_of([rates], build_usage())):
        with pytest.raises(TypeError):
            value[0]
        with pytest.raises(TypeError):
            value + value


def test_regional_surcharge_increases_only_token_rates():
    rates = Rates(10, 20, 0, 30, above_context_tokens=200_000, since=1_000.0)
    assert apply_regional_surcharge([rates], "anthropic", "us") == [
        Rates(11, 22, 0, 33, above_context_tokens=200_000, since=1_000.0)
    ]
    assert apply_regional_surcharge([rates], "openai", "us") == [rates]


def test_rate_card_is_stored_as_arrays_in_field_order():
    stored_text = "[[1, 2, 3, 4, 5, 6, 7.0, true], [1, 2, 3, 4, null, -1, -Infinity, false]]"
    rate_card = deserialize_rate_card(json.loads(stored_text))
    assert rate_card == [Rates(1, 2, 3, 4, 5, 6, 7.0, is_estimate=True), Rates(1, 2, 3, 4)]
    assert json.dumps(serialize_rate_card(rate_card)) == stored_text


@pytest.fixture
def get_signature_of_installation(tmp_path_factory, monkeypatch):
    """A function that installs a catalog package in a new directory and returns its signature."""
    monkeypatch.delitem(sys.modules, "genai_prices")

    def install_and_get_signature(version, data_hash):
        site_directory = tmp_path_factory.mktemp("site-packages")
        (package_directory := site_directory / "genai_prices").mkdir()
        (package_directory / "__init__.py").touch()
        (package_directory / "data.py").write_text("RATE = 2.5\n")
        (metadata_directory := site_directory / f"genai_prices-{version}.dist-info").mkdir()
        if data_hash:
            (metadata_directory / "RECORD").write_text(f"genai_prices/data.py,sha256={data_hash},11\r\n")
        monkeypatch.syspath_prepend(site_directory)
        return get_catalog_signature()

    return install_and_get_signature


@pytest.mark.parametrize(
    ("installed", "updated"),
    [(("0.4.3", None), ("0.4.4", None)), (("0.4.3", "old"), ("0.4.3", "new"))],
    ids=["new version without RECORD", "same version with new data"],
)
def test_catalog_signature_changes_when_update_keeps_file_size(
    get_signature_of_installation, installed, updated
):
    assert get_signature_of_installation(*installed) != get_signature_of_installation(*updated)


def test_catalog_signature_is_equal_for_two_installations_of_one_version(get_signature_of_installation):
    assert get_signature_of_installation("0.4.3", "hash") == get_signature_of_installation("0.4.3", "hash")
