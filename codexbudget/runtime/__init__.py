"""The SDK's entry points: `Budget`, `Hold`, `Gateway` and `Sandbox`."""

lazy from ._budget import Budget as Budget, current_usage as current_usage, is_inside_sandbox
lazy from ._gateway import Gateway as Gateway
lazy from ._hold import Hold as Hold
lazy from ._host_command import HostCommand
lazy from ._launch_options import LaunchOptions as LaunchOptions
lazy from ._sandbox import Command, Sandbox as Sandbox
lazy from ._self_test import ScratchEnvironment, create_scratch_environment, run_sandbox_self_test
lazy from ._stoppable_service import StoppableService as StoppableService

__all__ = [
    "Command",
    "HostCommand",
    "ScratchEnvironment",
    "create_scratch_environment",
    "is_inside_sandbox",
    "run_sandbox_self_test",
]
