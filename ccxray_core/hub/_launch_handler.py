"""The hub's handler of one launch, which routes its requests and adds its metadata to their turns."""

import copy
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import attrs

from ..agents import LAUNCHABLE_AGENTS, detect_agent
from ..history import History
from ..observation import Observation
from ..relay import PassThrough, Recorder, RecorderHandle, Request, TokenBinding
from ..turn import Turn
from ._network_config import build_upstream_url
from ._state_directory import TRAFFIC_MARKER_FILE, LaunchRegistration


class LaunchHandler:
    """Routes the requests of one registered launch, and stores their observations in `history`."""

    def __init__(
        self,
        launch_directory: Path,
        registration: LaunchRegistration,
        history: History,
        recorder: Recorder,
        on_warning: Callable[[str], None] | None,
    ) -> None:
        self.registration = registration
        self.recorder_handle = RecorderHandle(recorder, self._store_observation, on_warning)
        self.token_binding = TokenBinding(PassThrough(self._resolve_upstream_url), self.recorder_handle)
        self._launch_directory, self._history = launch_directory, history
        self._has_traffic = False

    def _resolve_upstream_url(self, request: Request) -> str | None:
        """Return the provider URL for `request`, or None if its path matches no registered route."""
        for prefix, route in self.registration.routes.items():
            if request.target.startswith(f"{prefix}/"):
                agent = LAUNCHABLE_AGENTS.get(prefix.split("/")[1]) or detect_agent(request.headers)
                subscription_url = route.subscription_url if agent.is_subscription(request.headers) else None
                return build_upstream_url(subscription_url or route.url, request.target.removeprefix(prefix))
        return None

    def _store_observation(self, observation: Observation) -> None:
        """Create the traffic marker at the first turn, and store `observation` with launch metadata."""
        registration = self.registration
        if observation.turns and not self._has_traffic:
            self._has_traffic = True
            with suppress(OSError):
                (self._launch_directory / TRAFFIC_MARKER_FILE).touch(mode=0o600)
        if account := registration.account:
            observation = attrs.evolve(
                observation,
                turns=[self._add_launch_metadata(turn) for turn in observation.turns],
                quotas=[copy.replace(quota, account=account) for quota in observation.quotas],
            )
        self._history.add(observation, keep_text=registration.keep_bodies)

    def _add_launch_metadata(self, turn: Turn) -> Turn:
        """Return `turn` with the launch's id, account, working directory and Git branch."""
        cwd = turn.cwd or self.registration.cwd
        # Prefer the branch on disk: a prompt has at most the branch from the start of the session.
        branch = read_git_branch(Path(cwd)) if cwd and cwd == self.registration.cwd else None
        return attrs.evolve(
            turn,
            launch_id=self._launch_directory.name,
            account=self.registration.account,
            cwd=cwd,
            git_branch=branch or turn.git_branch,
        )


def read_git_branch(directory: Path) -> str | None:
    """Return the branch that is checked out in the repository that contains `directory`, or None.

    It reads `HEAD` directly, because running git would apply the repository's untrusted configuration.
    """
    with suppress(OSError, ValueError, StopIteration):
        git_path = next(path / ".git" for path in (directory, *directory.parents) if (path / ".git").exists())
        if git_path.is_file():
            git_path = git_path.parent / _read_first_line(git_path).removeprefix("gitdir: ")
        _, ref_prefix, branch = _read_first_line(git_path / "HEAD").partition("ref: refs/heads/")
        # With the reftable format, HEAD is a placeholder that names the branch `.invalid`.
        return branch if ref_prefix and branch != ".invalid" else None
    return None


def _read_first_line(path: Path) -> str:
    """Return the stripped first line of `path`, or an empty string if it is not a regular file."""
    if not path.is_file():
        return ""
    with path.open(encoding="utf-8") as file:
        return file.readline(4096).strip()
