"""Budget arithmetic: pure functions that compute balances, costs and admission decisions."""

lazy from ._burn_rate import BurnRate as BurnRate, compute_burn_rate as compute_burn_rate
lazy from ._decision import Admit, Ask, Decision, Deny, Wait, decide
lazy from ._limits import (
    DEFAULTS_HOLDER as DEFAULTS_HOLDER,
    GLOBAL_HOLDER as GLOBAL_HOLDER,
    Balance,
    Bucket,
    Charge,
    ExternalUsage,
    Limit,
    Period,
    Unit,
    balances,
    build_pool_limits as build_pool_limits,
    compute_allowance as compute_allowance,
    format_amount as format_amount,
    format_holder as format_holder,
    get_period_start as get_period_start,
    policy_limits,
)
lazy from ._max_rates import MaxRates
lazy from ._money import format_usd, parse_micro_usd
lazy from ._periods import (
    get_reset_time as get_reset_time,
    get_utc_day as get_utc_day,
    list_billable_days as list_billable_days,
    resolve_report_day as resolve_report_day,
)
lazy from ._pricing import (
    ModelPricing as ModelPricing,
    PriceCatalog as PriceCatalog,
    is_regional as is_regional,
)
lazy from ._records import Record, RequestState, advance, charges
lazy from ._runs import (
    MAX_RUN_CEILING as MAX_RUN_CEILING,
    NO_SANDBOX_SUFFIX as NO_SANDBOX_SUFFIX,
    Run,
    RunLimits as RunLimits,
)

__all__ = [
    "Admit",
    "Ask",
    "Balance",
    "Bucket",
    "Charge",
    "Decision",
    "Deny",
    "ExternalUsage",
    "Limit",
    "MaxRates",
    "Period",
    "Record",
    "RequestState",
    "Run",
    "Unit",
    "Wait",
    "advance",
    "balances",
    "charges",
    "decide",
    "format_usd",
    "parse_micro_usd",
    "policy_limits",
]
