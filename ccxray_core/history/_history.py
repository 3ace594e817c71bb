"""`History`, the public interface for recording and querying turns."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Self, Unpack
lazy import copy

from ..errors import InvalidArgumentError
from ..text import escape_for_display, replace_surrogates
from ._queries import _aggregates
from ._queries._aggregates import Session, ToolUse
from ._queries._filters import Filters, TimeSpec, TurnFilter, parse_time
from ._queries._table import Table
from ._settings import Settings
from ._settings_file import SettingsFile
from ._storage import _quotas
from ._storage._database import Database, get_default_history_directory
from ._storage._pricing import TurnPricer
lazy from ..analysis import (
    Attribution,
    Brief,
    DiffLine,
    Footprint,
    Lane,
    Makeup,
    Ranked,
    Step,
    Summary,
    Totals,
    attention,
    compute_context_composition,
    diff_lines,
)
lazy from ..launch_registry import list_running_launches
lazy from ..observation import Bodies, Observation
lazy from ..quota import Quota
lazy from ._ingest._importer import (
    Imported,
    ProgressCallback,
    import_changed_transcripts,
    import_session,
)
lazy from ._ingest._indexer import index_bodies, index_transcripts
lazy from ._ingest._writer import BatchWriter
lazy from ._pruning import Pruning, apply_retention, count_prunable_turns, prune_turns
lazy from ._queries._active_sessions import ActiveSession, join_launches_to_sessions
lazy from ._queries._listings import (
    Page,
    Project,
    Series,
    build_time_series,
    list_projects,
    list_session_summaries,
    list_turn_summaries,
)
lazy from ._queries._search import Hit, search_text
lazy from ._queries._session_summary import build_session_summary, find_launch_session
lazy from ._queries._stars import Star, list_stars, set_star
lazy from ._queries._turn_detail import (
    PromptVersion,
    TurnDetail,
    list_prompt_versions,
    load_system_prompt,
    read_thread_timelines,
    read_turn_detail,
)
lazy from ._queries._turn_iterators import (
    TURN_COLUMNS,
    compute_attribution,
    compute_mcp_overhead,
    iter_export_rows,
    iter_resolved_turns,
    query_token_counts,
)
lazy from ._statistics import Health, read_history_stats
lazy from ._storage._bodies import load_bodies
lazy from ._storage._turn_rows import build_write_batch


class History:
    """The store of recorded and imported turns. It is safe to share between threads and processes.

    Create one with `History.open`. As a context manager, it closes its connection on exit. Query methods
    accept the keyword filters `since`, `until`, `cwd`, `session`, `agent`, `model` and `tz`, and raise
    `TypeError` for any other. Methods raise `RecordError` if the database or the settings file cannot be
    used, and its subclass `InvalidArgumentError` for an invalid argument.

    Args:
        path: The history directory.

    Attributes:
        path: The history directory.
        settings_path: The path of the settings file, `ccxray.toml`.
    """

    path: Path
    settings_path: Path

    def __init__(self, path: Path) -> None:
        self._database, self._settings_file = Database(path), SettingsFile(path)
        self.path, self.settings_path = path, self._settings_file.path

    @classmethod
    def open(cls, path: Path | str | None = None) -> Self:
        """Open the history in a directory. The directory and database are created on first use.

        Args:
            path: The history directory. The default is `CCXRAY_HOME`, or else the user's state directory.

        Returns:
            The history.
        """
        return cls(get_default_history_directory() if path is None else Path(path).expanduser().absolute())

    def close(self) -> None:
        """Close the database connection. The next query or write reopens it."""
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @property
    def settings(self) -> Settings:
        """The current contents of the settings file, which is read on each access."""
        return self._settings_file.load()

    def configure(self, **changes: object) -> None:
        """Update the settings file, preserving its comments.

        Args:
            **changes: The new value of each key. None removes a key.

        Raises:
            InvalidArgumentError: The updated settings would be invalid. The file is unchanged.
            RecordError: The existing file is invalid, or cannot be written.
        """
        with self._database.hold_lock("settings"), self._database.translate_errors():
            self._settings_file.update(changes)

    def update_exclusions(
        self, *, add: Iterable[str | Path] = (), remove: Iterable[str | Path] = (), **changes: object
    ) -> None:
        """Change the directories at or below which projects store no text. Stored text is not deleted.

        Args:
            add: Directories to exclude. A path may be relative or start with `~`.
            remove: Directories to stop excluding, by any of their aliases. One that is not excluded is
                ignored, and one that is also in `add` stays excluded.
            **changes: Other settings, as for `configure`. They are saved in the same write.

        Raises:
            InvalidArgumentError: A path is empty, or `changes` is invalid. The file is unchanged.
            RecordError: The settings file is invalid, or cannot be written.
            TypeError: `add` or `remove` is a string instead of a collection, or `changes` has `exclude`.
        """
        if "exclude" in changes:
            raise TypeError("`exclude` cannot be combined with `add` and `remove`; pass it to `configure`")
        if isinstance(add, str) or isinstance(remove, str):
            raise TypeError("`add` and `remove` must be collections of paths, not strings")
        with self._database.hold_lock("settings"), self._database.translate_errors():
            self._settings_file.update_exclusions(add, remove, changes)

    def add(self, observation: Observation, *, keep_text: bool = True) -> None:
        """Record a live observation, and apply the retention setting.

        Args:
            observation: The turns and related data to store.
            keep_text: Whether to store text, if the settings allow it. If False, only counters, names and
                sizes are stored, and later imports store no text for the session either.
        """
        batch, settings = build_write_batch(observation, is_live=True), self.settings
        with self._database.open_transaction(write=True) as db:
            BatchWriter(db, settings).write([batch], bodies=observation.bodies, keep_text=keep_text)
        self._apply_retention(settings)

    def add_quotas(self, quotas: Iterable[Quota]) -> None:
        """Record quota samples that have no turn, without loading the modules that write turns.

        Args:
            quotas: The samples. One that is older than the stored sample of its window is ignored.
        """
        with self._database.open_transaction(write=True) as db:
            _quotas.upsert_quotas(db, quotas)

    def import_transcripts(
        self,
        environ: Mapping[str, str] | None = None,
        home: Path | None = None,
        *,
        progress: ProgressCallback | None = None,
    ) -> Imported:
        """Import the new content of the agents' transcripts. The transcripts are never modified.

        The retention setting is applied afterwards, which may delete old turns.

        Args:
            environ: The environment variables that locate agent homes. The default is `os.environ`.
            home: The user's home directory. The default is `Path.home()`.
            progress: A callback that receives the bytes read and the total bytes, after each file.

        Returns:
            The number of changed files and new turns, and the errors by file.
        """
        settings, environ = self.settings, os.environ if environ is None else environ
        result = import_changed_transcripts(self._database, settings, environ, home or Path.home(), progress)
        self._apply_retention(settings, force=result.new_turns > 0)
        return result

    def follow(
        self,
        session_id: str,
        environ: Mapping[str, str] | None = None,
        home: Path | None = None,
        *,
        launch_id: str | None = None,
    ) -> Imported:
        """Import the new content of one session's transcripts, including those of its subagents.

        Args:
            session_id: The session's exact id. No other session's transcript is read.
            environ: The environment variables that locate agent homes. The default is `os.environ`.
            home: The user's home directory. The default is `Path.home()`.
            launch_id: The running launch that is recording the session, if there is one. Nothing is imported
                until it has recorded a turn in the session, because that turn determines whether the
                session's text may be stored.

        Returns:
            The number of changed files and new turns, and the errors by file.
        """
        if launch_id is not None and self.session_of_launch(launch_id) != session_id:
            return Imported(0, 0, {})
        environ = os.environ if environ is None else environ
        return import_session(self._database, self.settings, environ, home or Path.home(), session_id)

    def revision(self) -> int:
        """Return a counter that increases with every change to the history, by any process."""
        with self._database.open_transaction() as db:
            return int(db.execute("SELECT value FROM notes WHERE name = 'revision'").fetchone()[0])

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Open a context in which queries share one read transaction.

        Inside it, `totals`, `groups`, `sessions` and `tools` all read the same state of the history. `turns`
        and `steps` read their rows outside the transaction. Other threads that use this object wait until
        exit.
        """
        with self._open_query({}):
            yield

    def totals(self, **filters: Unpack[Filters]) -> Totals:
        """Sum the token counts and cost of the matching turns.

        Args:
            **filters: The turns to include, as described in `Filters`.

        Returns:
            The totals.

        Raises:
            InvalidArgumentError: A filter is invalid.
            RecordError: `session` does not match exactly one session.
        """
        with self._open_query(filters) as (db, turn_filter):
            return _aggregates.read_totals(db, turn_filter)

    def groups(self, by: str, **filters: Unpack[Filters]) -> dict[str | None, Totals]:
        """Sum the matching turns by period or by attribute.

        Args:
            by: `hour`, `day`, `week`, `month`, `model`, `project`, `branch`, `agent` or `session`.
            **filters: The turns to include, as described in `Filters`.

        Returns:
            The totals of each group. Periods are in chronological order, and other groups are in descending
                order of cost. The key is None for turns whose value is unknown.

        Raises:
            InvalidArgumentError: `by` or a filter is invalid.
            RecordError: `session` does not match exactly one session.
        """
        with self._open_query(filters) as (db, turn_filter):
            return _aggregates.read_grouped_totals(db, turn_filter, by)

    def sessions(self, **filters: Unpack[Filters]) -> list[Session]:
        """List the sessions that have matching turns.

        A turn with no session id, such as an SDK client's, is in no session, although `totals` and `turns`
        include it.

        Args:
            **filters: The turns to include, as described in `Filters`.

        Returns:
            The sessions, most recent first. Their totals cover only the matching turns.

        Raises:
            InvalidArgumentError: A filter is invalid.
            RecordError: `session` does not match exactly one session.
        """
        with self._open_query(filters) as (db, turn_filter):
            return _aggregates.list_sessions(db, turn_filter)

    def session(self, **filters: Unpack[Filters]) -> Summary:
        """Summarize the session that the filters select, by default the latest.

        Args:
            **filters: The filters that select the session, as described in `Filters`.

        Returns:
            A summary of all the session's turns, including those outside the filters.

        Raises:
            InvalidArgumentError: A filter is invalid.
            RecordError: No session matches the filters, or `session` matches more than one.
        """
        with self._open_query({**filters, "session": filters.get("session") or "latest"}) as (_, turn_filter):
            session_summary = self.summary(turn_filter.session_id or "")
        assert session_summary is not None
        return session_summary

    def summary(self, session_id: str) -> Summary | None:
        """Summarize one session. The query time does not depend on the size of the history.

        Args:
            session_id: The exact id that the agent assigned to the session.

        Returns:
            The summary, or None if the session has no stored turn.
        """
        with self._open_query({}) as (db, _):
            return build_session_summary(db, replace_surrogates(session_id), time.time())

    def session_of_launch(self, launch_id: str) -> str | None:
        """Find the current session of a launch.

        Args:
            launch_id: The launch's id.

        Returns:
            The session's id, or None before the launch's first turn.
        """
        with self._database.open_transaction() as db:
            return find_launch_session(db, replace_surrogates(launch_id))

    def live(self, within_seconds: float = 1_800, limit: int = 50) -> list[Ranked]:
        """List the recently active sessions, ranked by how urgently they need attention.

        Args:
            within_seconds: The maximum age of a session's latest turn.
            limit: The number of most recent sessions to rank, from 1 to 10,000.

        Returns:
            Each session's summary with its attention, most urgent first.

        Raises:
            InvalidArgumentError: `limit` is out of range.
        """
        recent_summaries = self.summaries(since=time.time() - within_seconds, limit=limit).items
        ranked_sessions = (Ranked(summary, attention(summary)) for summary in recent_summaries if summary.id)
        return sorted(ranked_sessions, key=lambda session: session.attention.order)

    def list_active_sessions(self) -> list[ActiveSession]:
        """List the running launches with their current sessions, and the other sessions that `live` lists.

        Returns:
            The entries, most urgent first. A launch that has neither an agent nor a turn is omitted.
        """
        launches = list_running_launches(self.path)
        recent_summaries = [session.summary for session in self.live()]
        with self._database.open_transaction() as db:
            return join_launches_to_sessions(db, launches, recent_summaries, time.time())

    def projects(
        self, *, after: str | None = None, limit: int = 100, **filters: Unpack[Filters]
    ) -> Page[Project]:
        """List the projects that have matching turns.

        Args:
            after: The previous page's `Page.next`, or None for the first page.
            limit: The page size, from 1 to 10,000.
            **filters: The turns to include, as described in `Filters`.

        Returns:
            One page of projects, most recently active first.

        Raises:
            InvalidArgumentError: `after`, `limit` or a filter is invalid.
        """
        with self._open_query(filters) as (db, turn_filter):
            return list_projects(db, turn_filter, after, limit)

    def summaries(
        self,
        *,
        project: str | None = None,
        title: str | None = None,
        starred: bool = False,
        order: str = "latest",
        after: str | None = None,
        limit: int = 30,
        **filters: Unpack[Filters],
    ) -> Page[Summary]:
        """List session summaries. The filters select sessions, and each summary covers its whole session.

        Args:
            project: An exact `Project.path`, or an empty string for sessions whose project is unknown.
            title: Words that must all occur in the title, ignoring case. Only the first 20 are used.
            starred: Whether to list only starred sessions.
            order: `latest` for the most recent first, or `costliest` for the most expensive first.
            after: The previous page's `Page.next`, or None for the first page.
            limit: The page size, from 1 to 10,000.
            **filters: The turns whose sessions are listed, as described in `Filters`.

        Returns:
            One page of summaries. The turns that have no session share one summary, whose `id` is empty.

        Raises:
            InvalidArgumentError: `order`, `after`, `limit` or a filter is invalid.
        """
        with self._open_query(filters) as (db, turn_filter):
            return list_session_summaries(
                db,
                turn_filter,
                project=project,
                title=title,
                starred=starred,
                order=order,
                after=after,
                limit=limit,
                now=time.time(),
            )

    def briefs(
        self, session_id: str, *, only: str | None = None, after: str | None = None, limit: int = 2_000
    ) -> Page[Brief]:
        """List a compact summary of each turn of a session.

        Args:
            session_id: The session's exact id.
            only: `error`, `subagent`, `mcp`, `skill` or `starred` to list only such turns, or None for all.
            after: The previous page's `Page.next`, or None for the first page.
            limit: The page size, from 1 to 10,000.

        Returns:
            One page of turn summaries, in chronological order.

        Raises:
            InvalidArgumentError: `only`, `after` or `limit` is invalid.
        """
        with self._open_query({}) as (db, _):
            return list_turn_summaries(db, replace_surrogates(session_id), only, after, limit)

    def series(self, by: str, period: str = "day", **filters: Unpack[Filters]) -> Series:
        """Compute a time series of totals, with one line for each value of `by`.

        Args:
            by: `model`, `project`, `agent`, `branch` or `session`.
            period: The length of one point: `hour`, `day`, `week` or `month`.
            **filters: The turns to include, as described in `Filters`.

        Returns:
            The period labels and the lines. Both are empty if no matching turn has a timestamp.

        Raises:
            InvalidArgumentError: `by`, `period` or a filter is invalid, or there are too many periods.
        """
        with self._open_query(filters) as (db, turn_filter):
            return build_time_series(db, turn_filter, by, period)

    def why(self, **filters: Unpack[Filters]) -> Attribution:
        """Attribute the tokens of the matching turns to sources such as prompts and tool results.

        Args:
            **filters: The turns to include, as described in `Filters`.

        Returns:
            The token attribution.

        Raises:
            InvalidArgumentError: A filter is invalid.
            RecordError: `session` does not match exactly one session.
        """
        with self._open_query(filters) as (db, turn_filter):
            return compute_attribution(db, turn_filter)

    def footprint(self, **filters: Unpack[Filters]) -> list[Footprint]:
        """Compare the token overhead of each MCP server's tool schemas with the server's use.

        Args:
            **filters: The turns to include, as described in `Filters`.

        Returns:
            One entry for each MCP server, largest overhead first.

        Raises:
            InvalidArgumentError: A filter is invalid.
            RecordError: `session` does not match exactly one session.
        """
        with self._open_query(filters) as (db, turn_filter):
            return compute_mcp_overhead(db, turn_filter)

    def tools(self, *, skills: bool = False, **filters: Unpack[Filters]) -> list[ToolUse]:
        """Count the calls and failures of each tool.

        Args:
            skills: Whether to count by Claude skill instead of by tool.
            **filters: The turns to include, as described in `Filters`.

        Returns:
            One entry for each tool or skill, most called first.

        Raises:
            InvalidArgumentError: A filter is invalid.
            RecordError: `session` does not match exactly one session.
        """
        with self._open_query(filters) as (db, turn_filter):
            return _aggregates.count_tool_calls(db, turn_filter, by_skill=skills)

    def turns(self, **filters: Unpack[Filters]) -> Table:
        """Query the matching turns as a table. The Export section of docs/reports.md lists its columns.

        Args:
            **filters: The turns to include, as described in `Filters`.

        Returns:
            A lazily evaluated table with one row for each turn, in chronological order.

        Raises:
            InvalidArgumentError: A filter is invalid.
            RecordError: `session` does not match exactly one session.
        """
        return Table(TURN_COLUMNS, self._create_row_reader(iter_export_rows, filters))

    def steps(self, **filters: Unpack[Filters]) -> Iterator[Step]:
        """Iterate over the matching turns, each joined with its tool results, prompt metadata and cost.

        Args:
            **filters: The turns to include, as described in `Filters`.

        Returns:
            An iterator, in chronological order, of the values that `ccxray_core.analysis` accepts.

        Raises:
            InvalidArgumentError: A filter is invalid.
            RecordError: `session` does not match exactly one session.
        """
        return self._create_row_reader(iter_resolved_turns, filters)()

    def bodies(self, turn_id: str) -> Bodies | None:
        """Load the redacted request and response of a live turn.

        Args:
            turn_id: The turn's `id` or `response_id`.

        Returns:
            The bodies, or None if they are not stored.
        """
        with self._database.open_transaction() as db:
            return load_bodies(db, replace_surrogates(turn_id))

    def system_prompt(self, system_hash: str) -> str | None:
        """Load the redacted text of a system prompt.

        Args:
            system_hash: The prompt's hash, such as a `PromptVersion.system_hash`.

        Returns:
            The text, or None if it is not stored.
        """
        with self._database.open_transaction() as db:
            return load_system_prompt(db, replace_surrogates(system_hash))

    def prompt_versions(self, session_id: str) -> list[PromptVersion]:
        """List the distinct system prompts of a session.

        Args:
            session_id: The session's exact id.

        Returns:
            One entry for each combination of system prompt and role, in order of first use.
        """
        with self._database.open_transaction() as db:
            return list_prompt_versions(db, replace_surrogates(session_id))

    def prompt_diff(self, old_hash: str, new_hash: str) -> list[DiffLine] | None:
        """Compare two system prompts line by line.

        Args:
            old_hash: The `system_hash` of the earlier prompt.
            new_hash: The `system_hash` of the later prompt.

        Returns:
            The lines of the diff, or None if the text of either prompt is not stored.
        """
        old, new = self.system_prompt(old_hash), self.system_prompt(new_hash)
        return None if old is None or new is None else diff_lines(old, new)

    def turn(self, turn_id: str) -> TurnDetail | None:
        """Load one turn's timeline, its cost breakdown and its changes since the previous request.

        Args:
            turn_id: The turn's `id` or `response_id`.

        Returns:
            The turn's details, or None if there is no such turn.
        """
        with self._open_query({}) as (db, _):
            return read_turn_detail(db, self.settings, replace_surrogates(turn_id))

    def lanes(self, session_id: str) -> list[Lane]:
        """Group a session's turns into per-thread timelines, for plotting on a time axis.

        Args:
            session_id: The session's exact id.

        Returns:
            The timelines of the main conversation, of each subagent and of the side calls.
        """
        with self._open_query({}) as (db, _):
            return read_thread_timelines(db, replace_surrogates(session_id))

    def makeup(self, session_id: str) -> Makeup:
        """Estimate the composition of a session's context at each turn.

        Args:
            session_id: The session's exact id.

        Returns:
            The composition at each turn, and the tool results that used the most tokens.
        """
        with self._open_query({}) as (db, _):
            return compute_context_composition(query_token_counts(db, [TurnFilter(session_id=session_id)]))

    def index_text(
        self,
        environ: Mapping[str, str] | None = None,
        home: Path | None = None,
        *,
        transcripts: bool = True,
        progress: ProgressCallback | None = None,
    ) -> None:
        """Add new text to the search index, which also gives imported turns their timelines.

        Call `import_transcripts` first, because it stores new turns faster than this method does.

        Args:
            environ: The environment variables that locate agent homes. The default is `os.environ`.
            home: The user's home directory. The default is `Path.home()`.
            transcripts: Whether to index transcripts, which also imports the turns of any new text. If False,
                only live turns are indexed.
            progress: A callback that receives the bytes read and the total bytes, after each transcript.
        """
        settings, environ = self.settings, os.environ if environ is None else environ
        index_bodies(self._database)
        if transcripts and settings.bodies:
            with self._database.hold_lock("index"), self._database.use_large_page_cache():
                index_transcripts(self._database, settings, environ, home or Path.home(), progress)

    def search(
        self,
        text: str,
        *,
        kind: str | None = None,
        after: str | None = None,
        limit: int = 30,
        **filters: Unpack[Filters],
    ) -> Page[Hit]:
        """Search the prompts, replies and tool calls that `index_text` has indexed.

        If no indexed text contains all the words, they are matched as prefixes instead.

        Args:
            text: The words that must all occur, in at most 1,000 characters. Words inside double quotes must
                be adjacent.
            kind: `prompt`, `text` (a reply) or `tool_call` to search only such text, or None for all three.
            after: The previous page's `Page.next`, or None for the first page.
            limit: The page size, from 1 to 10,000.
            **filters: The turns to include, as described in `Filters`.

        Returns:
            One page of search hits, newest first.

        Raises:
            InvalidArgumentError: `text` is too long, or `kind`, `after`, `limit` or a filter is invalid.
        """
        with self._open_query(filters) as (db, turn_filter):
            return search_text(db, turn_filter, text, kind, after, limit)

    def star(self, kind: str, name: str, on: bool = True) -> str:
        """Add or remove a star, which protects turns from `prune` and from retention.

        Args:
            kind: `project`, `session` or `turn`.
            name: The project's path, or the session's or turn's exact id.
            on: True to add the star, or False to remove it.

        Returns:
            The name as it is stored. For a project, it may be a normalized form of `name`.

        Raises:
            InvalidArgumentError: `kind` is invalid.
            RecordError: The history has no such project, session or turn.
        """
        with self._database.open_transaction(write=True) as db:
            return set_star(db, kind, name, is_starred=on)

    def stars(self) -> list[Star]:
        """Return all stars, most recently added first."""
        with self._database.open_transaction() as db:
            return list_stars(db)

    def quotas(self) -> list[Quota]:
        """Return the latest sample of each usage window of each account."""
        with self._database.open_transaction() as db:
            return _quotas.read_quotas(db)

    def health(self) -> Health:
        """Return the history's row counts, size on disk and import errors."""
        return read_history_stats(self._database)

    def plan_prune(
        self, *, older_than: TimeSpec | None = None, cwd: str | Path | None = None, session: str | None = None
    ) -> Pruning:
        """Count the turns that meet all the given conditions, without deleting anything.

        Args:
            older_than: A time, or an age such as `90d`. Only earlier turns match.
            cwd: A directory. Only projects at or below it match.
            session: A session's id, a unique prefix of it, `latest` or `costliest`.

        Returns:
            The plan to pass to `prune`.

        Raises:
            InvalidArgumentError: No condition is given, `older_than` is invalid or has the ambiguous unit
                `m`, or `session` is a title.
            RecordError: `session` does not match exactly one session.
        """
        if older_than is None and cwd is None and session is None:
            raise InvalidArgumentError(
                "Pruning requires a condition. Pass an age (`older_than`), a project (`cwd`) or a `session`."
            )
        if isinstance(older_than, str) and older_than.strip().lower().endswith("m"):
            raise InvalidArgumentError(
                f"The age older_than={escape_for_display(older_than, 40)} is ambiguous: "
                "m could be minutes or months. Use h, d or w."
            )
        filters: Filters = {"until": parse_time(older_than), "cwd": cwd, "session": session}
        with self._open_query(filters) as (db, turn_filter):
            selector, session_id = (session or "").strip().lower(), turn_filter.session_id or ""
            if selector not in ("latest", "costliest") and not session_id.lower().startswith(selector):
                raise InvalidArgumentError(
                    "Pruning requires a session's id, not its title. "
                    f'The id of the session matching "{escape_for_display(session, 80)}" is {session_id}.'
                )
            return Pruning(turn_filter, *count_prunable_turns(db, turn_filter))

    def prune(self, plan: Pruning, *, text_only: bool = False) -> int:
        """Permanently delete the unstarred turns that a plan selects. No import restores them.

        Args:
            plan: The result of `plan_prune`. Its conditions are evaluated again, so the number of turns may
                differ from `plan.turns`.
            text_only: Whether to delete only the turns' text, and retain their counters.

        Returns:
            The number of turns pruned.
        """
        with self._database.open_transaction(write=True) as db:
            turn_count = prune_turns(db, plan.selection, text_only=text_only)
        if turn_count:
            self._database.compact()
        return turn_count

    def _apply_retention(self, settings: Settings, *, force: bool = False) -> None:
        """Delete the unstarred turns that are older than `settings.retention_days`, if it is set.

        Unless `force` is set or the setting has changed, this runs at most once in each clock hour.
        """
        if settings.retention_days is not None:
            apply_retention(self._database, settings.retention_days, force=force)

    @contextmanager
    def _open_query(self, filters: Filters) -> Iterator[tuple[sqlite3.Connection, TurnFilter]]:
        """Reprice turns if prices changed, then yield a read transaction and the resolved `filters`."""
        turn_filter, settings = TurnFilter.from_filters(filters), self.settings
        with self._database.open_transaction() as db:
            prices_are_current = TurnPricer(db, settings).is_current()
        if not prices_are_current:
            with self._database.open_transaction(write=True) as db:
                TurnPricer(db, settings).reprice_if_stale()
        with self._database.open_transaction() as db:
            if (session := filters.get("session")) is not None:
                turn_filter = copy.replace(
                    turn_filter, session_id=_aggregates.resolve_session_id(db, turn_filter, session)
                )
            yield db, turn_filter

    def _create_row_reader[Item](
        self, read_rows: Callable[[sqlite3.Connection, TurnFilter], Iterator[Item]], filters: Filters
    ) -> Callable[[], Iterator[Item]]:
        """Resolve `filters` now, and return a function that runs `read_rows` on each call."""
        with self._open_query(filters) as (_, turn_filter):
            pass

        def iter_rows() -> Iterator[Item]:
            # Use a dedicated connection, so that a slow consumer blocks no other query.
            with self._database.translate_errors(), closing(self._database.connect()) as db:
                db.execute("BEGIN")
                yield from read_rows(db, turn_filter)

        return iter_rows
