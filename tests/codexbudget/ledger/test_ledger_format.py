"""Ledgers that releases wrote, and migration between formats. `ledger_sample.py` writes the samples."""

import sqlite3
from compression import zstd
from contextlib import closing

import pytest

from codexbudget import Budget, Refused
from codexbudget.budget import RequestState
from codexbudget.ledger import _postgres, _sqlite
from codexbudget.ledger._migrations import MIGRATIONS
from codexbudget.team import Edit, Team, move_ledger, start_team
from ledger_sample import LATEST_FORMAT, SAMPLE_POLICY, get_sample_path
from postgres import ENGINES, execute_sql, get_cluster


@pytest.fixture
def open_sample(home, clock):
    def open_on_engine(engine, format_number=LATEST_FORMAT):
        budget = Budget.create(home / "state", SAMPLE_POLICY, clock=clock)
        start_team(budget.installation).installation.close()
        path = home / "state" / "ledger.sqlite3"
        path.write_bytes(zstd.decompress(get_sample_path(format_number).read_bytes()))
        with closing(sqlite3.connect(path)) as ledger:
            ledger_id, revision = ledger.execute("SELECT id, revision FROM identity").fetchone()
        path.with_suffix(".witness").write_text(f"{ledger_id} {revision:020d}\n")
        if engine == "postgresql":
            move_ledger(budget.installation, get_cluster().create_database())
        return closing(budget)

    return open_on_engine


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("format_number", range(1, LATEST_FORMAT + 1))
def test_released_ledger_opens_with_all_its_data(open_sample, engine, format_number):
    with open_sample(engine, format_number) as budget:
        report, team = budget.report(), Team(budget.installation)
        (pool,), (usd,) = report.usage.pools, report.usage.dollars
        # The process of the reserved hold has exited, so that hold is now uncertain.
        assert (pool.granted, pool.baseline, pool.settled, pool.uncertain) == (4_000, 300, 4_750, 4_000)
        assert (usd.baseline, usd.settled, usd.uncertain) == (250_000, 29_900, 24_000)
        assert {record.phase for record in report.recent} == set(RequestState) - {RequestState.RESERVED}
        assert [record.charged_tokens for record in report.overruns] == [2_500]
        assert [
            (record.member, record.usage.cache_read_tokens) for record in report.recent if record.response_id
        ] == [("dev", 600)]

        owner_run, member_run = budget.installation.accounts.runs()
        assert (owner_run.run.folder, owner_run.run.pause_code, owner_run.limits[0].remaining) == (
            "/tmp",
            "repeated_error",
            7,
        )
        assert (member_run.run.member, member_run.sessions, member_run.used.tokens) == (
            "dev",
            ("session-1",),
            3_050,
        )

        team.transfer(source="ops", to="dev", tokens={"Daily": 500}, edit=Edit(operation="first"))
        team_report = team.report()
        remaining_by_name = {line.name: line.remaining for line in team_report.lines if line.limit == "Daily"}
        assert remaining_by_name == {"": 94_950, "web": 26_950, "dev": 17_450, "ops": 19_500, "qa": 20_000}
        assert [member.state for member in team_report.members] == ["active", "invited", "revoked"]
        assert [
            (allocation_request.amount, allocation_request.state)
            for allocation_request in team_report.petitions
        ] == [(700, "pending")]


def test_new_ledger_schema_equals_released_schema(open_sample, home):
    def read_schema(state_directory):
        with closing(sqlite3.connect(state_directory / "ledger.sqlite3")) as ledger:
            return sorted(ledger.execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL"))

    with open_sample("sqlite") as released, closing(Budget.create(home / "new", SAMPLE_POLICY)) as new:
        assert read_schema(released.installation.path) == read_schema(new.installation.path)


@pytest.mark.parametrize("engine", ENGINES)
def test_migration_is_atomic_and_backs_up_ledger_first(open_sample, engine, monkeypatch):
    with open_sample(engine) as budget:
        usage_before, installation = budget.usage(), budget.installation

        def add_migration(*statements):
            installation.close()
            for store in (_sqlite, _postgres):
                monkeypatch.setattr(store, "MIGRATIONS", [*MIGRATIONS, statements])

        add_migration("DELETE FROM totals", "SELECT nonsense")
        with pytest.raises(Refused):
            budget.usage()
        add_migration("DELETE FROM petitions")
        assert (budget.usage(), Team(installation).report().petitions) == (usage_before, ())
        if engine == "sqlite":
            backup = installation.path / f"ledger.sqlite3.format-{LATEST_FORMAT}"
            assert backup.stat().st_mode & 0o777 == 0o600
            with closing(sqlite3.connect(backup)) as backup_connection:
                assert backup_connection.execute("SELECT amount FROM petitions").fetchall() == [(700,)]
        else:
            url = (installation.path / "database.key").read_text()
            assert execute_sql(url, f"SELECT amount FROM codexbudget_format_{LATEST_FORMAT}.petitions") == [
                (700,)
            ]
