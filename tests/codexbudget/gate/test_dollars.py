"""Dollar budgets: the amounts held and settled, and the refusals."""

from datetime import date
from decimal import Decimal

import pytest

from ccxray_core import Usage
from ccxray_core.prices import Rates
from codexbudget import Budget, Refused, parse_policy
from codexbudget.budget import Ask, MaxRates, ModelPricing, parse_micro_usd
from gateway_requests import get_refusal_code, post_request
from policies import MODEL, build_policy_text
from processes import run_codex_api

PRICES = {"input_usd_per_million": 2, "output_usd_per_million": 10}
MILLION = 1_000_000


def reserve_and_settle(budget, model=MODEL, *, output_cap=1_000, tier=None, regional=False, **usage):
    """Reserve and settle one request, and return its held and charged cost in millionths of a dollar."""
    reported_usage = Usage(**{"input_tokens": 0, "output_tokens": 0} | usage)
    ask = Ask(
        input_tokens=reported_usage.context_tokens, max_output_tokens=output_cap, min_output_tokens=output_cap
    )
    reservation = budget.create_reservation_manager().create_reservation(model, ask)
    assert reservation.try_reserve()
    reservation.settle(reported_usage, tier=tier, regional=regional)
    return reservation.record.held_micro_usd, budget.report(1).recent[0].charged_micro_usd


def build_pricing(rate_cards, **options):
    return ModelPricing(
        parse_policy(build_policy_text(**options)), MODEL, lambda _model, tier: rate_cards.get(tier, ())
    )


def test_gateway_refuses_at_daily_dollar_limit_until_grant(make_budget, provider):
    budget = make_budget(model=PRICES, spending={"daily_usd": 0.01}, daily_tokens=MILLION)
    with budget.gateway() as gateway:
        responses = [post_request(gateway) for _ in range(4)]
        assert [get_refusal_code(response) for response in responses] == [None, None, None, "spending_limit"]
        for expected_text in (
            "The daily budget has $0.0025 of $0.01 left",
            "could cost $0.004",
            f"{MODEL} $0.0075",
        ):
            assert expected_text in responses[-1].text
        assert budget.usage().dollars[0].settled == 3 * (1_000 * 2 + 50 * 10)
        budget.installation.accounts.grant(usd="0.01")
        assert post_request(gateway).status_code == 200
    assert len(provider.generations) == 4


def test_hold_lowers_output_cap_to_remaining_dollars(make_budget):
    budget = make_budget(model=PRICES, spending={"daily_usd": 0.005})
    with budget.hold(MODEL, input_tokens=1_000) as hold:
        assert (hold.max_output_tokens, budget.usage().dollars[0].remaining) == (300, 0)


def test_policy_prices_apply_and_cache_rates_default_to_input_rate(make_budget):
    usage = {"input_tokens": 100, "cache_read_tokens": 1_000, "cache_write_tokens": 10, "output_tokens": 7}
    assert reserve_and_settle(make_budget(model=PRICES), **usage) == (1_110 * 2 + 10_000, 1_110 * 2 + 70)
    prices_with_cache = PRICES | {"cached_input_usd_per_million": 0.2, "cache_write_usd_per_million": 3}
    budget = make_budget(model=prices_with_cache)
    budget.installation.clock.advance(1)
    assert reserve_and_settle(budget, **usage) == (1_110 * 3 + 10_000, 200 + 200 + 30 + 70)


def test_max_rates_use_highest_applicable_band_tier_and_date():
    standard = [Rates(2, 10, 1, 3), Rates(4, 15, 2, 6, None, 272_000), Rates(9, 9, 9, 9, since=500)]
    rate_cards = {"standard": standard, "fast": [Rates(5, 20, 1, 5)], "flex": [Rates(1, 5, 1, 1)]}
    assert build_pricing(rate_cards).get_max_rates(272_000, 0, 1) == MaxRates(3, 10)
    assert build_pricing(rate_cards).get_max_rates(272_001, 0, 1) == MaxRates(6, 15)
    assert build_pricing(rate_cards).get_max_rates(1, 400, 600) == MaxRates(9, 10)
    assert build_pricing(rate_cards).get_max_rates(1, 600, 700) == MaxRates(9, 9)
    assert build_pricing(rate_cards, defaults={"service_tier": "fast"}).get_max_rates(1, 0, 1) == MaxRates(
        5, 20
    )
    assert build_pricing(rate_cards, defaults={"service_tier": "flex"}).get_max_rates(1, 0, 1) == MaxRates(
        3, 10
    )
    assert build_pricing(rate_cards, defaults={"service_tier": "ultrafast"}).get_max_rates(1, 0, 1) is None


@pytest.mark.parametrize("tier", ["standard", "fast"])
def test_long_prompts_at_catalog_prices_stay_within_dollar_limit(make_budget, clock, tier):
    from genai_prices import Usage as CatalogUsage, calc_price

    context = None if tier == "standard" else {"service_tier": "priority"}
    tokens = CatalogUsage(input_tokens=300_000, output_tokens=1_000)
    price_per_request = calc_price(tokens, MODEL, provider_id="openai", price_context=context).total_price
    spending = {"daily_usd": float(price_per_request * Decimal("3.5"))}
    budget = make_budget(daily_tokens=10 * MILLION, spending=spending, defaults={"service_tier": tier})
    with pytest.raises(Refused, match="spending_limit"):
        for _ in range(5):
            held_cost, cost = reserve_and_settle(budget, input_tokens=300_000, output_tokens=1_000)
            assert held_cost >= cost == parse_micro_usd(price_per_request)
    assert budget.usage().dollars[0].settled == 3 * parse_micro_usd(price_per_request)


def test_settle_applies_one_hour_cache_write_rate_and_regional_surcharge(make_budget, clock):
    model = "claude-sonnet-4-5"
    models = {model: {"pool": "Daily", "provider": "anthropic"}}
    budget = make_budget(daily_tokens=MILLION, models=models, defaults={"model": model})

    def measure_cost(**usage):
        clock.advance(1)
        held_cost, charged_cost = reserve_and_settle(budget, model, **usage)
        assert held_cost >= charged_cost
        return charged_cost

    input_cost = measure_cost(input_tokens=100_000)
    assert measure_cost(cache_write_tokens=100_000, cache_write_1h_tokens=100_000) == 2 * input_cost
    assert measure_cost(cache_write_tokens=100_000, cache_write_1h_tokens=0) == 1.25 * input_cost
    assert measure_cost(cache_write_tokens=100_000) == 2 * input_cost
    assert (
        measure_cost(cache_write_tokens=100_000, cache_write_1h_tokens=100_000, regional=True)
        == input_cost * 22 // 10
    )


@pytest.mark.parametrize("prices", [{}, dict.fromkeys(PRICES, 0)], ids=["missing", "zero"])
def test_unpriced_model_has_unknown_cost_and_is_refused_under_dollar_limit(make_budget, prices):
    options = {"models": {"brand-new": {"pool": "Daily", **prices}}, "defaults": {"model": "brand-new"}}
    budget = make_budget(**options)
    assert reserve_and_settle(budget, "brand-new", input_tokens=100) == (None, None)
    assert budget.report().models[0].unpriced_tokens == 100
    make_budget(**options, spending={"monthly_usd": 5})
    for operation in (budget.check_ready, lambda: reserve_and_settle(budget, "brand-new", input_tokens=100)):
        with pytest.raises(Refused, match="model_unpriced"):
            operation()


def test_policy_prices_expire_after_prices_valid_until(make_budget, clock):
    budget = make_budget(model=PRICES, spending={"daily_usd": 1, "prices_valid_until": date(2027, 3, 10)})
    reserve_and_settle(budget, input_tokens=1)
    clock.advance(86_400)
    with pytest.raises(Refused, match="prices_expired"):
        reserve_and_settle(budget, input_tokens=1)


def test_costlier_served_tier_pauses_requests_only_under_dollar_limit(make_budget):
    reserve_and_settle(budget := make_budget(), input_tokens=100, output_tokens=1_000, tier="priority")
    budget.check_ready()
    held_cost, _ = reserve_and_settle(
        make_budget(spending={"daily_usd": 9}), input_tokens=100, output_tokens=1_000, tier="priority"
    )
    with pytest.raises(Refused, match=r"cost \$.*usage_above_hold"):
        budget.check_ready()
    assert budget.report().overruns[0].charged_micro_usd > held_cost


def test_monthly_usage_persists_across_days_and_unused_grant_expires(make_budget, clock):
    budget = make_budget(model=PRICES, spending={"daily_usd": 1, "monthly_usd": 2}, daily_tokens=MILLION)
    reserve_and_settle(budget, input_tokens=400_000)
    budget.installation.accounts.grant(usd=5)
    assert [limit.remaining for limit in budget.usage().dollars] == [5_200_000, 6_200_000]
    clock.advance(86_400)
    assert [limit.remaining for limit in budget.usage().dollars] == [MILLION, 1_200_000]
    clock.advance(21 * 86_400)
    assert [limit.remaining for limit in budget.usage().dollars] == [MILLION, 2 * MILLION]


def test_dollar_limit_counts_usage_from_before_it_was_set(make_budget):
    reserve_and_settle(make_budget(model=PRICES), input_tokens=1_000)
    assert make_budget(model=PRICES, spending={"monthly_usd": 1}).usage().dollars[0].settled == 2_000


def test_dollar_baseline_replaces_previous_and_daily_counts_toward_monthly(make_budget, clock):
    budget = make_budget(model=PRICES, spending={"daily_usd": 5, "monthly_usd": 50})

    def set_usd_baselines(**usd):
        budget.installation.accounts.set_baselines({}, **usd)
        return [limit.baseline / MILLION for limit in budget.usage().dollars]

    assert set_usd_baselines(usd_today=3, usd_month=20) == [3, 20]
    assert set_usd_baselines(usd_today=1) == [1, 18]
    clock.advance(86_400)
    assert set_usd_baselines(usd_today=2) == [2, 20]
    assert set_usd_baselines(usd_month=0) == [2, 2]


def test_reconcile_charges_maximum_cost_unless_usd_is_passed(make_budget):
    budget = make_budget(model=PRICES, spending={"daily_usd": 1})
    with budget.hold(MODEL, input_tokens=1_000) as hold:
        pass
    costs = [budget.usage().dollars[0].uncertain]
    for verdict, usd in (("used", None), (1_100, None), (1_100, "0.003"), ("unused", None)):
        budget.installation.accounts.reconcile([hold.id], verdict, "the bill", usd=usd)
        costs.append(budget.usage().dollars[0].settled)
    assert costs == [12_000, 12_000, 100 * 2 + 1_000 * 10, 3_000, 0]


def test_replace_lost_ledger_leaves_no_dollars_for_period_without_baseline(make_budget):
    budget = make_budget(model=PRICES, spending={"daily_usd": 5, "monthly_usd": 50})
    (budget.installation.path / "ledger.sqlite3").unlink()
    budget.installation.replace_lost_ledger({"Daily": 0}, usd_today=1)
    assert [limit.remaining for limit in budget.usage().dollars] == [4 * MILLION, 0]


@pytest.mark.subprocess
def test_usage_command_prints_dollar_line_only_with_dollar_limit(make_budget):
    make_budget()
    assert "$" not in run_codex_api("usage").stdout
    make_budget(spending={"daily_usd": 5, "monthly_usd": 80})
    line = "Dollars: $5.00 / $5.00 remaining today; $80.00 / $80.00 remaining this month"
    assert run_codex_api("usage").stdout.splitlines()[1:] == [line]


@pytest.mark.subprocess
def test_suggested_prices_hold_same_amount_as_catalog(make_budget):
    held_cost, _ = reserve_and_settle(make_budget(daily_tokens=MILLION), input_tokens=300_000)
    suggested_prices = Budget.open().installation.get_suggested_prices(Budget.open().policy, MODEL)
    assert all(
        f"{key} = {usd:f}" in run_codex_api("policy", "prices").stdout
        for key, usd in suggested_prices.items()
    )
    priced_budget = make_budget(
        daily_tokens=MILLION, model={key: float(usd) for key, usd in suggested_prices.items()}
    )
    assert reserve_and_settle(priced_budget, input_tokens=300_000)[0] == held_cost
