"""Joins each agent to its session and budget. The library computes the metrics and the ranking."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any, NamedTuple

from ccxray_core import History
from ccxray_core.agents import AGENTS
from ccxray_core.analysis import Attention, Summary, attention, plain
from ccxray_core.launch_registry import LaunchInfo, list_running_launches
lazy from codexbudget import Budget, BudgetError

from ._client import Pane
from ._pane_matching import PaneMatch
lazy from .._cli._formatting import format_compact_number


class RemainingBudget(NamedTuple):
    """The remainder of the limit that a launch is closest to exhausting.

    The names of the fields and of `is_urgent` are JSON keys, and the field order is stored in a state file.

    Attributes:
        label: The limit's display name.
        amount: The formatted remaining amount, or an error message if `percent` is None.
        percent: The remaining percentage of the limit, or None if the budget cannot be read.
        is_low: Whether the limit has reached the policy's warning threshold.
        is_the_runs: Whether this is a per-run limit, which no other launch shares.
    """

    label: str
    amount: str
    percent: float | None
    is_low: bool
    is_the_runs: bool = False

    @property
    def is_urgent(self) -> bool:
        """Whether the limit is low or the budget cannot be read."""
        return self.is_low or self.percent is None


BudgetReader = Callable[[LaunchInfo, str | None, "Summary | None"], RemainingBudget | None]


class AgentStatus(NamedTuple):
    """The status of one agent, as a badge or a Mission Control row shows it.

    Attributes:
        key: A stable identifier: the pane's terminal id, or else the launch id, or else the session id.
        agent: The agent's name, or None if unknown.
        pane: The agent's Herdr pane, or None if the status was not built from a pane.
        launch: The running launch, or None if none was matched.
        match_kind: How the session was matched: "launch", "session id" or "not linked", or "history" for a
            recent session with no pane or launch.
        session_id: The session's id, or None if unknown.
        summary: The session's summary, or None if no turn is recorded.
        budget: The remaining budget, or None if no budget limits the launch.
        attention: The urgency, its reason and the next step.
    """

    key: str
    agent: str | None
    pane: Pane | None
    launch: LaunchInfo | None
    match_kind: str
    session_id: str | None
    summary: Summary | None
    budget: RemainingBudget | None
    attention: Attention

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that `--json` prints for this agent."""
        pane = self.pane and {"id": self.pane.id, "name": self.pane.name, "status": self.pane.status}
        return {
            "agent": self.agent,
            "pane": pane,
            "link": self.match_kind,
            "launch_id": self.launch and self.launch.id,
            "session": plain(self.summary),
            "budget": plain(self.budget),
            "attention": plain(self.attention),
        }


def build_pane_statuses(
    history: History, pane_matches: Iterable[PaneMatch], read_budget: BudgetReader
) -> list[AgentStatus]:
    """Build a status for each of `pane_matches`, most urgent first."""
    agent_statuses = []
    for pane_match in pane_matches:
        pane, launch, native_session_id = pane_match.pane, pane_match.launch, pane_match.native_session_id
        session_id = (launch and history.session_of_launch(launch.id)) or native_session_id
        match_kind = "launch" if launch else "session id" if native_session_id else "not linked"
        summary = history.summary(session_id) if session_id else None
        agent_statuses.append(
            _build_agent_status(pane.terminal_id, pane, launch, match_kind, session_id, summary, read_budget)
        )
    return _sort_by_urgency(agent_statuses)


def build_session_statuses(history: History, read_budget: BudgetReader) -> list[AgentStatus]:
    """Build statuses for the running launches and other recent sessions, most urgent first."""
    active_sessions = history.list_active_sessions()
    launches_by_id = {launch.id: launch for launch in list_running_launches(history.path)}
    agent_statuses = []
    for session in active_sessions:
        session_id = session.summary.id if session.summary else None
        # The launch is None if it ended between the two listings.
        launch = launches_by_id.get(session.launch_id or "")
        key, match_kind = session.launch_id or session_id or "", "launch" if session.launch_id else "history"
        agent_statuses.append(
            _build_agent_status(key, None, launch, match_kind, session_id, session.summary, read_budget)
        )
    # The library's order does not take the budgets into account.
    return _sort_by_urgency(agent_statuses)


def _build_agent_status(
    key: str,
    pane: Pane | None,
    launch: LaunchInfo | None,
    match_kind: str,
    session_id: str | None,
    summary: Summary | None,
    read_budget: BudgetReader,
) -> AgentStatus:
    """Build an `AgentStatus`, resolving its agent name, remaining budget and attention level."""
    agent = next((source.agent for source in (pane, launch, summary) if source and source.agent), None)
    budget = read_budget(launch, agent, summary) if launch and launch.budget else None
    agent_attention = attention(
        summary,
        pane_state=pane.status if pane else None,
        is_linked=match_kind != "not linked",
        budget_left_percent=budget.percent if budget else None,
        is_budget_low=bool(budget and budget.is_low),
    )
    return AgentStatus(key, agent, pane, launch, match_kind, session_id, summary, budget, agent_attention)


def _sort_by_urgency(agent_statuses: list[AgentStatus]) -> list[AgentStatus]:
    return sorted(agent_statuses, key=lambda agent_status: agent_status.attention.order)


def read_remaining_budget(
    launch: LaunchInfo, agent: str | None, summary: Summary | None
) -> RemainingBudget | None:
    """Return the limit of `launch` with the smallest remaining fraction, or None if it has no limit.

    The model in `summary` selects the pool or, before the first turn, `agent` does. If the budget cannot be
    read, the result carries the error message.
    """
    try:
        with closing(Budget.open(launch.budget)) as budget:
            policy, usage = budget.policy, budget.usage(run=launch.id)
    except BudgetError as error:
        return RemainingBudget("Budget", str(error), None, False)
    provider = AGENTS[agent].provider if agent in AGENTS else None
    model_name = policy.resolve_model_name(summary.model if summary else None, provider)
    if (tightest_limit := usage.find_tightest_limit(policy.get_model(model_name).pool)) is None:
        return None
    amount = {
        "tokens": format_compact_number(tightest_limit.remaining),
        "requests": f"{tightest_limit.remaining:,} req",
    }.get(tightest_limit.unit)
    return RemainingBudget(
        tightest_limit.label or tightest_limit.id,
        amount or tightest_limit.shown(tightest_limit.remaining),
        tightest_limit.remaining_percent,
        tightest_limit.is_low,
        tightest_limit.period == "run",
    )
