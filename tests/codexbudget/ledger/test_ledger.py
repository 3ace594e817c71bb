"""The ledger on both engines, its SQLite file, and its balances across policy changes."""

import gc
import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date

import pytest

from ccxray_core import History, Usage
from codexbudget import Budget, BudgetError, Refused
from codexbudget.budget import Ask
from codexbudget.ledger import SQLiteStore
from gateway_requests import get_refusal_code, post_request
from policies import MODEL, build_policy_text, get_pool_usage
from polling import wait_until
from postgres import ENGINES, configure_ledger_engine

parametrize_engines = pytest.mark.parametrize("engine", ENGINES)


@pytest.fixture
def engine():
    return "sqlite"


@pytest.fixture(autouse=True)
def configured_engine(home, engine):
    configure_ledger_engine(engine, home / "state")


def spend_tokens(budget, tokens, model=MODEL):
    with budget.hold(model, input_tokens=tokens) as hold:
        hold.settle(Usage(input_tokens=tokens, output_tokens=0))


def replace_with_other_ledger(ledger):
    other_budget = Budget.create(ledger.parent / "other", build_policy_text())
    other_budget.close()
    os.replace(other_budget.installation.path / ledger.name, ledger)


CORRUPTION_BY_NAME = {
    "deleted": lambda ledger: ledger.unlink(),
    "all deleted": lambda ledger: [
        path.unlink() for path in ledger.parent.glob("ledger.*") if path.is_file()
    ],
    "emptied": lambda ledger: ledger.write_bytes(b""),
    "overwritten": lambda ledger: ledger.write_bytes(b"garbage " * 5_000),
    "truncated": lambda ledger: os.truncate(ledger, 5_000),
    "replaced": replace_with_other_ledger,
    "rolled back": lambda ledger: shutil.copy(ledger.with_name("backup"), ledger),
    "rollback guard deleted": lambda ledger: ledger.with_suffix(".witness").unlink(),
}


@pytest.mark.parametrize("is_running", [False, True], ids=["stopped", "running"])
@pytest.mark.parametrize("corruption", CORRUPTION_BY_NAME)
def test_lost_ledger_refuses_requests_until_owner_replaces_it(make_budget, provider, corruption, is_running):
    budget = make_budget()
    ledger = budget.installation.path / "ledger.sqlite3"
    shutil.copy(ledger, ledger.with_name("backup"))
    spend_tokens(budget, 3_000)
    budget.close()
    with budget.gateway() as gateway:
        if is_running:
            post_request(gateway)
        sent_count = len(provider.generations)
        CORRUPTION_BY_NAME[corruption](ledger)
        make_budget()
        for _ in range(2):
            response = post_request(gateway)
            assert get_refusal_code(response) == "ledger_lost"
        assert "reconcile --new-ledger" in response.text
        assert len(provider.generations) == sent_count

        budget.installation.replace_lost_ledger({})
        assert get_refusal_code(post_request(gateway)) == "pool_exhausted"
        budget.installation.accounts.set_baselines({"daily": 3_000})
        assert post_request(gateway).status_code == 200
    assert get_pool_usage(budget).remaining == 10_000 - 3_000 - 1_050


@parametrize_engines
def test_intact_ledger_cannot_be_replaced(budget):
    spend_tokens(budget, 3_000)
    with pytest.raises(BudgetError, match="intact"):
        budget.installation.replace_lost_ledger({"Daily": 0})
    assert get_pool_usage(budget).settled == 3_000


@parametrize_engines
def test_failed_settlement_write_is_retried_in_next_transaction(budget, notices):
    (guard_path,) = budget.installation.path.glob("*.witness")
    with budget.hold(MODEL, input_tokens=100) as hold:
        moved_guard_path = guard_path.rename(guard_path.with_name("moved"))
        hold.settle(Usage(input_tokens=100, output_tokens=5))
    assert "not recorded yet" in notices[0]
    moved_guard_path.rename(guard_path)
    assert (get_pool_usage(budget).settled, get_pool_usage(budget).reserved) == (105, 0)


@parametrize_engines
def test_newer_ledger_format_is_refused(budget, engine):
    with budget.installation.ledger.open_transaction() as transaction:
        transaction.execute(
            "PRAGMA user_version = 999" if engine == "sqlite" else "UPDATE format SET version = 999"
        )
    with closing(Budget.open()) as reopened_budget, pytest.raises(Refused, match="ledger_too_new"):
        reopened_budget.usage()


@parametrize_engines
def test_entries_cannot_be_updated_or_deleted(budget):
    spend_tokens(budget, 100)
    ledger = budget.installation.ledger
    for statement in ("DELETE FROM entries", "UPDATE entries SET input_tokens = 0"):
        with pytest.raises(Refused, match="only appends"), ledger.open_transaction() as transaction:
            transaction.execute(statement)
    with ledger.open_transaction() as transaction:
        assert transaction.execute("SELECT phase FROM entries ORDER BY seq").fetchall() == [
            ("reserved",),
            ("settled",),
        ]


@parametrize_engines
def test_group_commit_operations_see_each_other_and_fail_independently(budget):
    def run_operation(tokens):
        if tokens is None:
            return budget.installation.ledger.run_in_group_commit(
                lambda transaction: transaction.add_grant(0, "", "Daily", "tokens", 5, "") or 1 / 0
            )
        ask = Ask(input_tokens=tokens, max_output_tokens=1_000, min_output_tokens=1_000)
        return reservations.create_reservation(MODEL, ask).try_reserve(may_wait=False)

    reservations, ledger = budget.create_reservation_manager(), budget.installation.ledger
    with ThreadPoolExecutor(9) as executor, ledger.open_transaction():
        futures = [executor.submit(run_operation, tokens) for tokens in (*[1_000] * 4, None, *[1_000] * 4)]
        wait_until(lambda: all(future.running() for future in futures))
    outcomes = Counter(type(future.exception()).__name__ for future in futures)
    assert outcomes == {"NoneType": 5, "Refused": 3, "ZeroDivisionError": 1}
    assert (get_pool_usage(budget).reserved, get_pool_usage(budget, date(1970, 1, 1)).granted) == (10_000, 0)


def test_sqlite_commits_are_fully_synced(budget):
    with (
        closing(SQLiteStore(budget.installation.path / "ledger.sqlite3")) as store,
        store.open_transaction() as connection,
    ):
        assert connection.execute("PRAGMA synchronous").fetchone() == (2,)


@parametrize_engines
def test_baseline_replaces_previous_and_lasts_one_day(budget, clock):
    for tokens in (9_000, 4_000):
        budget.installation.accounts.set_baselines({"Daily": tokens})
    assert (get_pool_usage(budget).baseline, get_pool_usage(budget).remaining) == (4_000, 6_000)
    clock.advance(86_400)
    assert get_pool_usage(budget).baseline == 0


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        ({MODEL: "Main", "small": "Cheap"}, {"Main": 1_030, "Cheap": 200}),
        ({MODEL: "A", "small": "A"}, {"A": 1_230}),
        ({MODEL: "A", "new": "B"}, {"A": 1_030, "B": 200}),
        ({MODEL: "A"}, {"A": 1_230}),
        ({MODEL: "B", "small": "B", "new": "A"}, {"A": 1_030, "B": 1_230}),
    ],
    ids=["renamed", "merged", "model swapped", "pool dropped", "model moved"],
)
@parametrize_engines
def test_policy_change_preserves_usage(make_budget, models, expected):
    def apply_pools(pool_by_model):
        pools = {name: {"daily_tokens": 10_000} for name in pool_by_model.values()}
        return make_budget(
            pools=pools, models={model: {"pool": name} for model, name in pool_by_model.items()}
        )

    budget = apply_pools({MODEL: "A", "small": "B"})
    spend_tokens(budget, 1_000)
    spend_tokens(budget, 200, "small")
    budget.installation.accounts.set_baselines({"A": 30})
    assert {pool.id: pool.ceiling - pool.remaining for pool in apply_pools(models).usage().pools} == expected


@parametrize_engines
def test_baseline_follows_moved_models_and_never_refills_pool(make_budget):
    def apply_pools(**models_by_pool):
        pools = {name: {"daily_tokens": 10_000} for name in models_by_pool}
        models = {model: {"pool": name} for name, names in models_by_pool.items() for model in names}
        return make_budget(pools=pools, models=models, defaults={"model": "c"})

    def get_baselines(budget):
        return {pool.id: pool.baseline for pool in budget.usage().pools}

    apply_pools(Big="ab", Small="c").installation.accounts.set_baselines({"Big": 9_000})
    moved_budget = apply_pools(Renamed="b", Small="ac")
    assert get_baselines(moved_budget) == {"Renamed": 9_000, "Small": 9_000}
    moved_budget.installation.accounts.set_baselines({"Small": 0})
    assert get_baselines(moved_budget) == {"Renamed": 9_000, "Small": 0}
    assert get_baselines(apply_pools(Big="ab", Small="c")) == {"Big": 9_000, "Small": 0}


@parametrize_engines
def test_reconcile_corrects_earlier_verdict(budget):
    with budget.hold(MODEL, input_tokens=1_000) as hold:
        pass
    changed_counts = [
        len(budget.installation.accounts.reconcile([hold.id], verdict, "why"))
        for verdict in ("unused", 1_900, 1_900)
    ]
    assert (changed_counts, get_pool_usage(budget).settled) == ([1, 1, 0], 1_900)


def test_directory_name_is_not_parsed_as_uri(home):
    with closing(Budget.create(home / "100%25 sure? #1", build_policy_text())) as budget:
        spend_tokens(budget, 100)
        assert get_pool_usage(budget).settled == 100
    assert [path.name for path in home.iterdir() if "100" in path.name] == ["100%25 sure? #1"]


@parametrize_engines
def test_unclosed_budget_and_history_are_collected_without_warning(budget, recwarn):
    unclosed_objects = [Budget.open(), History.open()]
    unclosed_objects.append(unclosed_objects)
    unclosed_objects[0].close()
    # The objects are now in an older generation than their connections, which are finalized first.
    gc.collect(0)
    assert (get_pool_usage(unclosed_objects[0]).settled, unclosed_objects[1].totals().turns) == (0, 0)
    del unclosed_objects
    gc.collect()
    assert [str(warning.message) for warning in recwarn] == []
