"""The hub, a relay process that launches share, and the launcher that runs an agent through it."""

lazy from ..diagnostics import Check
lazy from ._dashboard_link import Visit, visit
lazy from ._dashboard_routes import DashboardHandler, Site
lazy from ._doctor import diagnose
lazy from ._intercept_rpc import HubInterceptor as HubInterceptor
lazy from ._intercepts import EVERY_SESSION, HeldRequest, Intercepts
lazy from ._launcher import build_launch_request as build_launch_request, launch
lazy from ._network_config import build_no_proxy_variables as build_no_proxy_variables
lazy from ._server import Hub, run_in_background
lazy from ._status_client import HubStatus, LaunchStatus, running_hubs

__all__ = [
    "EVERY_SESSION",
    "Check",
    "DashboardHandler",
    "HeldRequest",
    "Hub",
    "HubStatus",
    "Intercepts",
    "LaunchStatus",
    "Site",
    "Visit",
    "diagnose",
    "launch",
    "run_in_background",
    "running_hubs",
    "visit",
]
