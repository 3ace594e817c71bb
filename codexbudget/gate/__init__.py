"""Budget enforcement for requests: the allowlist, token count, reservation and settlement."""

lazy from ._accounting._account_service import AccountService
lazy from ._accounting._accounts import Accounts, ReconciliationOutcome
lazy from ._accounting._baselines import (
    OptionalUsd,
    record_baselines as record_baselines,
    require_count as require_count,
    resolve_pool_name as resolve_pool_name,
    validate_baselines,
)
lazy from ._accounting._reports import Report as Report, RunReport
lazy from ._accounting._usage_report import LimitLevel, LimitUsage as LimitUsage, UsageReport as UsageReport
lazy from ._balances import read_balances as read_balances
lazy from ._error_responses import (
    REFUSAL_HEADER as REFUSAL_HEADER,
    ErrorResponse as ErrorResponse,
    build_error_response as build_error_response,
    build_rejection as build_rejection,
    format_client_message as format_client_message,
)
lazy from ._gate import (
    BudgetGate as BudgetGate,
    JsonRedactor as JsonRedactor,
    decode_and_redact_request as decode_and_redact_request,
)
lazy from ._member_limits import (
    MemberLimits as MemberLimits,
    MemberLimitsProvider as MemberLimitsProvider,
    StalePolicyError as StalePolicyError,
)
lazy from ._provider_clock import (
    ProviderTime as ProviderTime,
    estimate_provider_time as estimate_provider_time,
)
lazy from ._reservations import Reservation as Reservation, ReservationManager as ReservationManager
lazy from ._usage_breakdown import UsageGroup

__all__ = [
    "AccountService",
    "Accounts",
    "LimitLevel",
    "OptionalUsd",
    "ReconciliationOutcome",
    "RunReport",
    "UsageGroup",
    "validate_baselines",
]
