"""The POST routes of the JSON API. Each route is a struct that decodes and executes its request body."""

from typing import Final, Literal

import msgspec

from ccxray_core import History
from ccxray_core.hub import Intercepts


class Command(msgspec.Struct, forbid_unknown_fields=True):
    """The base class of POST request bodies. The field names of a subclass are its JSON keys."""

    def execute(self, history: History, intercepts: Intercepts) -> None:
        """Apply the command to `history` or `intercepts`."""
        raise NotImplementedError


class _StarCommand(Command):
    """Stars the project, session or turn `name`, or unstars it if `on` is false."""

    kind: Literal["project", "session", "turn"]
    name: str
    on: bool = True

    def execute(self, history: History, intercepts: Intercepts) -> None:
        history.star(self.kind, self.name, self.on)


class _ArmCommand(Command):
    """Enables request interception for `session`, or disables it if `on` is false."""

    session: str
    on: bool = True
    timeout_seconds: float | None = None

    def execute(self, history: History, intercepts: Intercepts) -> None:
        if not self.on:
            intercepts.disarm(self.session)
        elif self.timeout_seconds is None:
            intercepts.arm(self.session)
        else:
            intercepts.arm(self.session, self.timeout_seconds)


class _ForwardCommand(Command):
    """Forwards the held request `id`. Unless `body` is None, it replaces the original body."""

    id: str
    body: str | None = None

    def execute(self, history: History, intercepts: Intercepts) -> None:
        intercepts.forward(self.id, None if self.body is None else self.body.encode())


class _RejectCommand(Command):
    """Rejects the held request `id` with an optional `reason`."""

    id: str
    reason: str = ""

    def execute(self, history: History, intercepts: Intercepts) -> None:
        intercepts.reject(self.id, self.reason)


COMMAND_ROUTES: Final[dict[str, type[Command]]] = {
    "stars": _StarCommand,
    "arm": _ArmCommand,
    "forward": _ForwardCommand,
    "reject": _RejectCommand,
}
