"""One user's persistent state (policy, ledger, keys, projects and launches), and its maintenance."""

lazy from ccxray_core.diagnostics import Check

lazy from ..protection import Hazard, Protection
lazy from ._billing._evidence import Evidence, FreeUseEvidenceStore
lazy from ._billing._probe import PROBE_OUTPUT_TOKENS, await_evidence, select_probe_model, send_probe
lazy from ._billing._usage_api import UsageRow
lazy from ._billing._usage_audit import Audit, Reading
lazy from ._credentials import CredentialStore
lazy from ._doctor import diagnose_installation, diagnose_machine
lazy from ._installation import MISSING_TEAM_EXTRA as MISSING_TEAM_EXTRA, Installation as Installation
lazy from ._launch_registry import LaunchHandle as LaunchHandle, Runs, StopResult
lazy from ._membership import Membership
lazy from ._paths import COORDINATOR_DIRECTORY as COORDINATOR_DIRECTORY, DATABASE_FILE as DATABASE_FILE
lazy from ._policy._draft import Draft
lazy from ._policy._estimates import TYPICAL_REQUEST_TOKENS, estimate_requests_per_day
lazy from ._policy._review import PolicyReview
lazy from ._policy._store import PolicyFiles
lazy from ._policy._team_sync import build_member_policy as build_member_policy
lazy from ._projects import Projects
lazy from ._roles._gate_context import GateOptions as GateOptions, RunningGate as RunningGate
lazy from ._support_bundle import build_support_bundle as build_support_bundle, write_support_bundle
lazy from ._uninstall import UninstallResult, choose_archive_path, uninstall

__all__ = [
    "PROBE_OUTPUT_TOKENS",
    "TYPICAL_REQUEST_TOKENS",
    "Audit",
    "Check",
    "CredentialStore",
    "Draft",
    "Evidence",
    "FreeUseEvidenceStore",
    "Hazard",
    "Membership",
    "PolicyFiles",
    "PolicyReview",
    "Projects",
    "Protection",
    "Reading",
    "Runs",
    "StopResult",
    "UninstallResult",
    "UsageRow",
    "await_evidence",
    "choose_archive_path",
    "diagnose_installation",
    "diagnose_machine",
    "estimate_requests_per_day",
    "select_probe_model",
    "send_probe",
    "uninstall",
    "write_support_bundle",
]
