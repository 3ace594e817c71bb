"""Test doubles for a model provider and a clock, for this project's tests and for users' tests."""

from ._clock import FakeClock
from ._provider import Billed, FakeProvider, Received
from ._script import Step, call, run_script, run_shell, say, think
lazy from ._script import JsonObject

__all__ = [
    "Billed",
    "FakeClock",
    "FakeProvider",
    "JsonObject",
    "Received",
    "Step",
    "call",
    "run_script",
    "run_shell",
    "say",
    "think",
]
