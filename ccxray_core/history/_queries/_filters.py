"""Parse query filters, and translate them to SQL clauses."""

import re
import time
from collections.abc import Sequence
from datetime import date, datetime, timedelta, tzinfo
from pathlib import Path
from typing import Any, Final, TypedDict

from ...errors import InvalidArgumentError
from ...frozen_value import FrozenValue
from ...text import escape_for_display, replace_surrogates
from .._settings import get_path_aliases
from .._storage._rollups import QUARTER_SECONDS, build_rollup_query

TimeSpec = str | datetime | date | timedelta | float
"""A point in time, or a duration before now, in any form that `Filters` accepts."""

_UNIT_SECONDS: Final = {"m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_DEFAULT_UNTIL: Final = float(2**40)
PROJECT_PATH: Final = "COALESCE(sessions.project, cwd)"


class Filters(TypedDict, total=False):
    """The keyword arguments that select turns in `History` queries. A turn must match all of them.

    An omitted or None filter matches every turn. A turn whose start is unknown matches no time range.

    A time is a `datetime`, a `date`, Unix seconds, a `timedelta` before now, or a string: an age such as
    `90m`, `5h`, `7d` or `2w`, `today`, `yesterday`, or an ISO 8601 date or time.

    Attributes:
        since: The inclusive start of the time range.
        until: The exclusive end of the time range. A date includes that whole day.
        cwd: One or more directories. Projects at or below any of them match.
        session: `latest`, `costliest`, a session id or its prefix, or part of a title. It must match exactly
            one session.
        agent: The agent's name, ignoring case.
        model: The model's full name, ignoring case.
        tz: The time zone for dates and for grouping by period. The default is the local time zone.
    """

    since: TimeSpec | None
    until: TimeSpec | None
    cwd: str | Path | Sequence[str | Path] | None
    session: str | None
    agent: str | None
    model: str | None
    tz: tzinfo | None


class TurnFilter(FrozenValue):
    """`Filters` resolved to Unix seconds, path aliases, a session id and lowercase names.

    Each `build_` method returns SQL text and its positional parameters. A clause is the text after `FROM`,
    and ends in a `WHERE` condition that the caller can extend with `AND`.
    """

    since: float | None = None
    until: float | None = None
    directories: tuple[str, ...] = ()
    session_id: str | None = None
    agent: str | None = None
    model: str | None = None
    tz: tzinfo | None = None

    @classmethod
    def from_filters(cls, filters: Filters) -> TurnFilter:
        """Resolve all of `filters` except `session`, which requires a database query."""
        if unknown_keys := filters.keys() - Filters.__annotations__.keys():
            raise TypeError(f"unknown filter {min(unknown_keys)!r}; use {', '.join(Filters.__annotations__)}")
        tz, cwd = filters.get("tz"), filters.get("cwd")
        directories = [cwd] if isinstance(cwd, str | Path) else cwd or ()
        since, until = parse_time(filters.get("since"), tz), parse_time(filters.get("until"), tz, is_end=True)
        if since is not None and until is not None and since >= until:
            raise InvalidArgumentError(
                "The time range is empty: "
                f"since={escape_for_display(filters.get('since'), 40)} is not before "
                f"until={escape_for_display(filters.get('until'), 40)}. Swap or correct them."
            )
        agent, model = filters.get("agent"), filters.get("model")
        aliases = tuple(alias for directory in directories for alias in get_path_aliases(directory))
        return cls(since, until, aliases, None, agent and agent.lower(), model and model.lower(), tz)

    @property
    def selects_all_turns(self) -> bool:
        """Whether no condition is set. The time zone is not a condition."""
        return self == TurnFilter(tz=self.tz)

    def build_rollups_clause(self) -> tuple[str, list[Any]]:
        """Return a clause over the selected rollups, joined to `sessions`.

        A quarter that is only partly inside the time range is aggregated from its turns.
        """
        table, parameters = "sums", []
        if (self.since, self.until) != (None, None):
            since, until = self._get_time_range()
            first_quarter, end_quarter = -(-since // QUARTER_SECONDS), until // QUARTER_SECONDS
            partial_quarters = build_rollup_query(
                "session_id IN (SELECT session_id FROM sums WHERE quarter IN (?, ?)) "
                "AND started_at >= ? AND started_at < ? AND (started_at < ? OR started_at >= ?)"
            )
            table = f"(SELECT * FROM sums WHERE quarter >= ? AND quarter < ? UNION ALL {partial_quarters})"
            parameters = [
                first_quarter,
                end_quarter,
                first_quarter - 1,
                end_quarter,
                since,
                until,
                first_quarter * QUARTER_SECONDS,
                end_quarter * QUARTER_SECONDS,
            ]
        conditions, extra_parameters = self._build_attribute_condition()
        return (
            f"{table} AS sums LEFT JOIN sessions USING (session_id) WHERE {conditions}",
            parameters + extra_parameters,
        )

    def build_turns_clause(self) -> tuple[str, list[Any]]:
        """Return a clause over the selected turns, joined to `sessions`."""
        conditions, parameters = self.build_turn_condition()
        # `turns` has no index by time or directory, so use the rollups to find the sessions to scan.
        if self.session_id is None and (self.directories or (self.since, self.until) != (None, None)):
            rollups_clause, extra_parameters = self.build_rollups_clause()
            conditions, parameters = (
                f"{conditions} AND session_id IN (SELECT session_id FROM {rollups_clause})",
                parameters + extra_parameters,
            )
        return f"turns LEFT JOIN sessions USING (session_id) WHERE {conditions}", parameters

    def build_turn_condition(self) -> tuple[str, list[Any]]:
        """Return the condition that a row of `turns`, joined to `sessions`, is selected."""
        conditions, parameters = self._build_attribute_condition()
        if (self.since, self.until) == (None, None):
            return conditions, parameters
        return f"{conditions} AND started_at >= ? AND started_at < ?", [*parameters, *self._get_time_range()]

    def _get_time_range(self) -> tuple[float, float]:
        """Return `(since, until)`, with 0 and `_DEFAULT_UNTIL` for the bounds that are not set."""
        return self.since or 0.0, _DEFAULT_UNTIL if self.until is None else self.until

    def _build_attribute_condition(self) -> tuple[str, list[Any]]:
        """Return the condition for every filter except the time range."""
        exact_matches = {"session_id": self.session_id, "agent": self.agent, "LOWER(model)": self.model}
        conditions = [f"{column} = ?" for column, value in exact_matches.items() if value is not None]
        parameters: list[Any] = [
            replace_surrogates(value) for value in exact_matches.values() if value is not None
        ]
        if self.directories:
            conditions.append(
                f"({' OR '.join([f'''INSTR({PROJECT_PATH} || '/', ?) = 1'''] * len(self.directories))})"
            )
            parameters += [replace_surrogates(directory.rstrip("/") + "/") for directory in self.directories]
        return " AND ".join(conditions) or "1", parameters


def parse_time(value: TimeSpec | None, tz: tzinfo | None = None, *, is_end: bool = False) -> float | None:
    """Convert `value`, an age such as `7d`, a date or a time, to Unix seconds. None stays None.

    `tz` applies to a value that has no time zone. With `is_end`, a date means the end of that day.
    """
    if isinstance(value, str):
        value = _parse_time_text(value.strip().lower(), tz)
    if isinstance(value, timedelta):
        return time.time() - value.total_seconds()
    if isinstance(value, date) and not isinstance(value, datetime):
        value = datetime.combine(value + timedelta(days=is_end), datetime.min.time())
    if isinstance(value, datetime):
        return value.replace(tzinfo=value.tzinfo or tz).timestamp()
    return value


def _parse_time_text(text: str, tz: tzinfo | None) -> date | timedelta:
    """Parse lowercase `text` as `today`, `yesterday`, an age, or an ISO 8601 date or time."""
    if text in ("today", "yesterday"):
        return datetime.now(tz).date() - timedelta(days=text == "yesterday")
    if age := re.fullmatch(r"(\d{1,5}) ?([mhdw])", text):
        return timedelta(seconds=int(age[1]) * _UNIT_SECONDS[age[2]])
    try:
        parsed = (
            date.fromisoformat(text)
            if len(text) <= len("2027-01-02")
            else datetime.fromisoformat(text.upper())
        )
    except ValueError:
        parsed = date.min
    if not 1970 < parsed.year < 3000:
        raise InvalidArgumentError(
            f'"{escape_for_display(text, 40)}" is not a time. Use an age such as 90m, 5h, 7d or 2w; '
            "today or yesterday; 2027-01-02; or 2027-01-02T15:00."
        )
    return parsed
