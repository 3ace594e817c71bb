"""`LaunchOptions`, with which `Sandbox` and `HostCommand` extend a `Gateway`."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path

import attrs

from ..gate import JsonRedactor
from ..installation import LaunchHandle


@attrs.frozen(kw_only=True)
class LaunchOptions:
    """What a gateway needs to know about the program that it serves. The defaults suit any API client.

    Attributes:
        project_directory: The directory that the run belongs to, whose free disk space is checked, or `None`.
        agent_name: The agent's name in the run's record, or `None` if it is unknown.
        redact_secrets: Removes secret values from a request's JSON, or is `None` for no redaction.
        open_services: Returns a context manager that is entered after the relay starts, and exited before the
            relay stops.
        resolve_cwd: Maps the working directory that a request reports to the one that its turn records.
    """

    project_directory: Path | None = None
    agent_name: str | None = None
    redact_secrets: JsonRedactor | None = None
    open_services: Callable[[LaunchHandle], AbstractAsyncContextManager[object]] = nullcontext
    resolve_cwd: Callable[[str | None], str | None] = lambda reported_cwd: reported_cwd
