"""A member's usage and run reports, which are fetched from the coordinator."""

import hmac
import os
from datetime import date
from typing import Any, Final, NoReturn

import attrs

lazy from ccxray_core.serialization import structure_value

from ..budget import Run
from ..errors import Code, Refused
from ..gate import Report, RunReport, UsageReport
from ..state_directory import StateDirectory
from ._client import CoordinatorClient

_PATH_DIGESTS_FILE: Final = "team-folders.json"


class PathPseudonymizer:
    """Maps project paths to keyed digests, so that the coordinator never receives a member's paths.

    The HMAC key and the reverse mapping stay in the member's state directory.

    Args:
        state_directory: The member's state directory.
    """

    def __init__(self, state_directory: StateDirectory) -> None:
        self._state_directory = state_directory

    def hash_path(self, directory: str | None) -> str | None:
        """Return the digest of a path, and store the pair for `read_paths_by_digest`.

        Args:
            directory: The path of a project directory, or None.

        Returns:
            16 hexadecimal digits, or None if `directory` is None.
        """
        if directory is None:
            return None
        if existing_digest := next(
            (digest for digest, path in self.read_paths_by_digest().items() if path == directory), None
        ):
            return existing_digest
        with self._state_directory.edit_json(_PATH_DIGESTS_FILE) as fields:
            salt = fields.setdefault("salt", os.urandom(16).hex())
            digest = hmac.digest(salt.encode(), os.fsencode(directory), "sha256").hex()[:16]
            fields.setdefault("paths", {})[digest] = directory
        return digest

    def read_paths_by_digest(self) -> dict[str, str]:
        """Read the reverse mapping.

        Returns:
            Each path that has been hashed, by its digest.
        """
        return dict(self._state_directory.read_json(_PATH_DIGESTS_FILE).get("paths", {}))


def build_owner_only_error() -> Refused:
    """Build the error for an operation that a team member's installation cannot perform."""
    return Refused(Code.OWNER_ONLY, "Only the team's owner can do that; this installation is a member's.")


class RemoteAccounts:
    """The `AccountService` of a team member, which fetches its reports from the coordinator.

    The report methods raise `Refused` if the coordinator is unreachable. `grant`, `set_baselines`,
    `reconcile` and `acknowledge_overruns` always raise `Refused` with `Code.OWNER_ONLY`.

    Args:
        client: The client of the coordinator.
        path_pseudonymizer: The mapping between local paths and the digests that the coordinator stores.
    """

    def __init__(self, client: CoordinatorClient, path_pseudonymizer: PathPseudonymizer) -> None:
        self._call_rpc, self._path_pseudonymizer = client.call_rpc, path_pseudonymizer

    def get_usage(
        self, day: date | None = None, *, run: str | None = None, pace: bool = False
    ) -> UsageReport:
        """Fetch the member's balances.

        Args:
            day: The UTC day, by default today.
            run: The id of a run whose limits are included, if any.
            pace: Whether to include burn rates.

        Returns:
            The usage of each limit that applies to the member.
        """
        return UsageReport.from_json(self._call_rpc("usage", day=day and day.isoformat(), run=run, pace=pace))

    def get_report(self, recent: int) -> Report:
        """Fetch the member's report.

        Args:
            recent: The number of recent requests to include, at most 1,000.

        Returns:
            The report, with each run's directory digest replaced by its local path, or by None if unknown.
        """
        report = Report.from_json(self._call_rpc("report", count=recent))
        paths_by_digest = self._path_pseudonymizer.read_paths_by_digest()
        return attrs.evolve(
            report,
            runs=tuple(
                attrs.evolve(run, folder=paths_by_digest.get(run.folder or "")) for run in report.runs
            ),
        )

    def runs(self, count: int = 20, *, folder: str | None = None) -> list[RunReport]:
        """Fetch the member's latest runs.

        Args:
            count: The maximum number of runs, at most 1,000.
            folder: The project directory whose runs are listed, or None for all.

        Returns:
            The runs' reports, newest first.
        """
        rpc_results = self._call_rpc("runs", count=count, folder=self._path_pseudonymizer.hash_path(folder))
        paths_by_digest = self._path_pseudonymizer.read_paths_by_digest()
        return [_parse_run_report(rpc_result, paths_by_digest) for rpc_result in rpc_results]

    def run(self, run_id: str = "last", *, folder: str | None = None) -> RunReport:
        """Fetch one of the member's runs.

        Args:
            run_id: The id of a run or of one of its launches, or `last`.
            folder: The project directory in which `last` is resolved, if any.

        Returns:
            The run's report.
        """
        rpc_result = self._call_rpc("run", run=run_id, folder=self._path_pseudonymizer.hash_path(folder))
        return _parse_run_report(rpc_result, self._path_pseudonymizer.read_paths_by_digest())

    def continue_run(self, run_id: str = "last", *, folder: str | None = None) -> Run:
        """Unpause one of the member's runs. A run that is not paused is left unchanged.

        Args:
            run_id: The id of a run or of one of its launches, or `last`.
            folder: The project directory in which `last` is resolved, if any.

        Returns:
            The run as it was before the call.
        """
        previous_run = self._call_rpc(
            "continue", run=run_id, folder=self._path_pseudonymizer.hash_path(folder)
        )
        return _restore_directory(
            structure_value(previous_run, Run), self._path_pseudonymizer.read_paths_by_digest()
        )

    def check_not_paused(self) -> None:
        """Check that the coordinator is ready to send this member's requests.

        Raises:
            Refused: The coordinator is not ready or is unreachable.
        """
        self._call_rpc("ready")

    def _raise_owner_only(self, *_args: object, **_kwargs: object) -> NoReturn:
        """Raise `Refused`, because only the team's owner may call this method."""
        raise build_owner_only_error()

    grant = set_baselines = reconcile = acknowledge_overruns = _raise_owner_only


def _parse_run_report(rpc_result: Any, paths_by_digest: dict[str, str]) -> RunReport:
    report = RunReport.from_rpc(rpc_result)
    return attrs.evolve(report, run=_restore_directory(report.run, paths_by_digest))


def _restore_directory(run: Run, paths_by_digest: dict[str, str]) -> Run:
    """Return `run` with the digest in `folder` replaced by its local path, or by None if unknown."""
    return attrs.evolve(run, folder=paths_by_digest.get(run.folder or ""))
