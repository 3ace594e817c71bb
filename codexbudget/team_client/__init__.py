"""A team member's client of the coordinator, and the member protocol's shared definitions."""

lazy from ._accounts import (
    PathPseudonymizer as PathPseudonymizer,
    RemoteAccounts as RemoteAccounts,
    build_owner_only_error as build_owner_only_error,
)
lazy from ._client import (
    LAUNCH_HEADER as LAUNCH_HEADER,
    RPC_PATH_PREFIX as RPC_PATH_PREFIX,
    CoordinatorClient as CoordinatorClient,
)
lazy from ._forwarding_gate import ForwardingGate as ForwardingGate
lazy from ._invitation import (
    Invitation as Invitation,
    compute_certificate_fingerprint as compute_certificate_fingerprint,
    normalize_coordinator_url as normalize_coordinator_url,
)
