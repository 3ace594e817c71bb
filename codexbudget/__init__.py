"""Token and dollar budgets, and a sandbox, that make coding agents safe to leave running."""

lazy from ccxray_core.turn import Usage

lazy from . import budget, policy
lazy from .budget import RunLimits
lazy from .errors import BudgetError, Code, Explanation, PolicyError, Refused, SandboxError, explain
lazy from .gate import LimitUsage, Report, UsageReport
lazy from .installation import Installation
lazy from .policy import Policy, parse_policy
lazy from .runtime import Budget, Gateway, Hold, Sandbox, current_usage

__all__ = [
    "Budget",
    "BudgetError",
    "Code",
    "Explanation",
    "Gateway",
    "Hold",
    "Installation",
    "LimitUsage",
    "Policy",
    "PolicyError",
    "Refused",
    "Report",
    "RunLimits",
    "Sandbox",
    "SandboxError",
    "Usage",
    "UsageReport",
    "budget",
    "current_usage",
    "explain",
    "parse_policy",
    "policy",
]
