"""Reports of usage by request, model and run, including the requests that the owner must resolve."""

import shlex
from typing import Any, Final

import attrs

lazy from ccxray_core.agents import AGENTS
lazy from ccxray_core.serialization import structure_value, unstructure_value

from ...budget import (
    GLOBAL_HOLDER,
    NO_SANDBOX_SUFFIX,
    Charge,
    MaxRates,
    Record,
    RequestState,
    Run,
    format_holder,
)
from ...errors import Refused
from ...ledger import LedgerTransaction
from .._usage_breakdown import UsageGroup, add_run_details, group_usage
from ._usage_report import LimitUsage, UsageReport

# The classes that are an array of their fields in the JSON form of a `Record`.
_RECORD_ARRAY_TYPES: Final = (MaxRates,)


@attrs.frozen
class Report:
    """Today's balances and usage, with the recent and unresolved requests.

    Attributes:
        usage: The balances, with burn rates.
        recent: The most recently changed requests, from any day, with the latest start time first.
        uncertain: The uncertain requests that are not yet reconciled, from any day.
        overruns: The unacknowledged requests whose usage exceeded the hold. Requests are paused while there
            is one.
        models: Today's usage by model, largest first.
        runs: Today's usage of the ten largest runs, largest first.
    """

    usage: UsageReport
    recent: tuple[Record, ...]
    uncertain: tuple[Record, ...]
    overruns: tuple[Record, ...]
    models: tuple[UsageGroup, ...]
    runs: tuple[UsageGroup, ...]

    def to_json(self) -> dict[str, Any]:
        """Convert the report to JSON-compatible values.

        Returns:
            The keys of `UsageReport.to_json`, plus `requests`, `uncertain`, `overruns`, `models` and `runs`.
        """
        record_lists = {"requests": self.recent, "uncertain": self.uncertain, "overruns": self.overruns}
        return {
            **self.usage.to_json(),
            **{name: list(map(_record_to_json, records)) for name, records in record_lists.items()},
            "models": [unstructure_value(usage_group) for usage_group in self.models],
            "runs": [unstructure_value(usage_group) for usage_group in self.runs],
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Report:
        """Rebuild a report from `fields`, the output of `to_json`."""

        def parse_records(name: str) -> tuple[Record, ...]:
            return structure_value(fields[name], tuple[Record, ...], array_types=_RECORD_ARRAY_TYPES)

        return cls(
            usage=UsageReport.from_json(fields),
            recent=parse_records("requests"),
            uncertain=parse_records("uncertain"),
            overruns=parse_records("overruns"),
            models=structure_value(fields["models"], tuple[UsageGroup, ...]),
            runs=structure_value(fields["runs"], tuple[UsageGroup, ...]),
        )


@attrs.frozen
class RunReport:
    """The state of a run, with everything that is needed to resume it. It contains no prompt text.

    Attributes:
        run: The run.
        used: The run's total usage, excluding holds in flight.
        limits: The balances of the run's limits.
        sessions: The agent's session ids, oldest first.
        last: The record of the most recently changed request, or None if there is none.
        uncertain: The run's uncertain requests.
    """

    run: Run
    used: UsageGroup
    limits: tuple[LimitUsage, ...]
    sessions: tuple[str, ...]
    last: Record | None
    uncertain: tuple[Record, ...]

    @property
    def stop(self) -> str | None:
        """The reason why the run is paused or its last request was refused, or None."""
        if self.run.pause_code is not None:
            return str(Refused(self.run.pause_code, self.run.pause_message or ""))
        was_refused = self.last is not None and self.last.phase is RequestState.REFUSED
        return f"Its last request was refused, as {self.last.note}." if self.last and was_refused else None

    @property
    def resume_command(self) -> str | None:
        """The shell command that resumes the run's latest agent session.

        It is None if the run has no session, no known agent or no project directory on this machine.
        """
        directory, agent_name = self.run.folder or "", self.run.agent or ""
        agent = AGENTS.get(agent_name.removesuffix(NO_SANDBOX_SUFFIX))
        # For a team member's run, the owner's ledger stores a digest of the directory instead of its path.
        if agent is None or not self.sessions or not directory.startswith("/"):
            return None
        if agent_name == "codex":
            argv = ["resume"]
        else:
            options = ["--no-sandbox"] if agent_name.endswith(NO_SANDBOX_SUFFIX) else []
            argv = ["run", *options, "--", agent.name, agent.resume_argument]
        return f"cd {shlex.quote(directory)} && {shlex.join(['codex-api', *argv, self.sessions[-1]])}"

    def to_json(self) -> dict[str, Any]:
        """Return the report as a flat dictionary of JSON-compatible values."""
        return {
            **attrs.asdict(self.run, filter=attrs.filters.exclude("ceilings", "member", "pause_message")),
            **{
                name: getattr(self.used, name)
                for name in ("tokens", "micro_usd", "requests", "unpriced_tokens")
            },
            "limits": [limit.to_json() for limit in self.limits],
            "sessions": self.sessions,
            "stop": self.stop,
            "uncertain": [record.id for record in self.uncertain],
        }

    def to_rpc(self) -> object:
        """Convert the whole report to the JSON array that a team's coordinator sends to a member."""
        return unstructure_value(self, array_types=_RPC_ARRAY_TYPES)

    @classmethod
    def from_rpc(cls, fields: object) -> RunReport:
        """Rebuild a report from `fields`, the output of `to_rpc`."""
        return structure_value(fields, cls, array_types=_RPC_ARRAY_TYPES)


# The classes that the team protocol sends as an array of their fields, whose order is therefore fixed.
_RPC_ARRAY_TYPES: Final = (RunReport, UsageGroup, LimitUsage, *_RECORD_ARRAY_TYPES)


def build_report(
    transaction: LedgerTransaction, usage: UsageReport, recent_count: int, member: str | None
) -> Report:
    """Build the `Report` for the day of `usage`, restricted to `member` unless that is None."""

    def filter_by_member(records: list[Record]) -> tuple[Record, ...]:
        return tuple(record for record in records if member in (None, record.member))

    charges = transaction.read_charges(
        [usage.date], [format_holder("member", member) if member else GLOBAL_HOLDER]
    )
    daily_charges = [charge for charge in charges if isinstance(charge, Charge) and charge.period == "day"]
    return Report(
        usage,
        # The provider's clock has a resolution of one second, so keep the ledger's order within a second.
        tuple(
            sorted(
                transaction.list_recent_records(recent_count, member=member),
                key=lambda record: -int(record.started_at),
            )
        ),
        filter_by_member(transaction.list_open_records("uncertain")),
        filter_by_member(transaction.list_open_records("overrun")),
        tuple(group_usage(daily_charges, "model")),
        tuple(
            add_run_details(
                transaction,
                group_usage(transaction.read_charges_by_holder_kind("run", usage.date), "holder"),
                member,
            )
        ),
    )


def build_run_report(
    transaction: LedgerTransaction, run: Run, usage: UsageReport, uncertain_records: list[Record]
) -> RunReport:
    """Build the report of `run`. `usage` must include the run's limits."""
    charges = transaction.read_charges([usage.date], [format_holder("run", run.id)])
    usage_groups = group_usage(
        (charge for charge in charges if isinstance(charge, Charge) and charge.period == "run"), "holder"
    )
    return RunReport(
        run,
        usage_groups[0] if usage_groups else UsageGroup(run.id, 0, 0, 0, 0),
        usage.run,
        tuple(transaction.runs.list_sessions(run.id)),
        next(iter(transaction.list_recent_records(1, run_id=run.id)), None),
        tuple(record for record in uncertain_records if record.run_id == run.id),
    )


def _record_to_json(record: Record) -> dict[str, Any]:
    return {
        **unstructure_value(record, array_types=_RECORD_ARRAY_TYPES),
        "charged_tokens": record.charged_tokens,
        "charged_micro_usd": record.charged_micro_usd,
    }
