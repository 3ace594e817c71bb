"""Writes a sample ledger with a row of every kind, which later releases must be able to open.

Before a release with a new ledger format, run `python tests/support/ledger_sample.py DIRECTORY` with an empty
scratch directory, and commit the new file in `tests/fixtures/released`.
"""

import sqlite3
import sys
from compression import zstd
from contextlib import closing
from pathlib import Path

import attrs
import pytest

from ccxray_core import Usage
from ccxray_core.testing import FakeClock
from codexbudget import Budget, Code, Refused
from codexbudget.budget import Ask, Run
from codexbudget.ledger._migrations import MIGRATIONS
from codexbudget.team import Edit, Invitation, Limits, start_team
from codexbudget.team._member_service import MemberService
from codexbudget.team._snapshot import hash_token
from policies import MODEL, NOON, build_policy_text
from processes import ROOT

LATEST_FORMAT = len(MIGRATIONS)
SAMPLE_POLICY = build_policy_text(
    daily_tokens=100_000,
    model={"input_usd_per_million": 2, "output_usd_per_million": 10},
    spending={"daily_usd": 5},
)
ASK = Ask(input_tokens=1_000, max_output_tokens=1_000, min_output_tokens=1_000)


def build_sample(directory):
    """Populate a ledger under `directory`, and return the content of its database file."""
    budget = Budget.create(directory / "state", SAMPLE_POLICY, clock=FakeClock(NOON), on_notice=str)
    installation, accounts = budget.installation, budget.installation.accounts
    team = start_team(installation)
    team.set_defaults(Limits(daily={"Daily": 20_000}))
    team.set_project("web", Limits(daily={"Daily": 30_000}))
    for name in ("dev", "ops", "qa"):
        limits = Limits(monthly_usd=3 if name == "dev" else None)
        team.add_member(
            name, project="web", url="https://127.0.0.1:1", invite=directory / name, limits=limits
        )
    team.revoke("qa")
    team.transfer(source="ops", to="dev", tokens={"Daily": 500}, edit=Edit(operation="first"))
    member_service = MemberService(installation, str)
    token_hash = hash_token(
        member_service.redeem_invitation(Invitation.read(directory / "dev").secret)["token"]
    )
    member_service.handle_rpc(token_hash, "request", b'{"amount": 700, "reason": "a large refactor"}')
    member_reservations = member_service.create_reservation_manager(
        token_hash, b'{"id": "run_00000000000a", "started_at": 0, "agent": "codex"}'.hex()
    )
    owner_reservations = budget.create_reservation_manager(
        Run(id="run_own", started_at=0, folder="/tmp", ceilings={"requests": 9})
    )

    def reserve_request(reservations):
        reservation = reservations.create_reservation(MODEL, ASK, session_id="session-1")
        reservation.try_reserve()
        return reservation

    reserve_request(member_reservations).settle(
        Usage(input_tokens=400, cache_read_tokens=600, output_tokens=50), response_id="resp_1"
    )
    reserve_request(member_reservations).release("the provider returned status 429")
    reserve_request(member_reservations).mark_uncertain("its response was interrupted")
    (reconciled := reserve_request(owner_reservations)).mark_uncertain("its response was interrupted")
    accounts.reconcile([reconciled.record.id], 1_200, "the provider's usage page")
    with pytest.raises(Refused):
        member_reservations.create_reservation(
            MODEL, Ask(input_tokens=50_000, max_output_tokens=1, min_output_tokens=1)
        ).try_reserve()
    accounts.set_baselines({"Daily": 300}, usd_today="0.25")
    accounts.grant(tokens=4_000)
    accounts.grant(requests=1, run="run_own")
    reserve_request(owner_reservations)
    overrun = reserve_request(owner_reservations)
    owner_reservations.pause_run(Code.REPEATED_ERROR, "It keeps failing.")
    with installation.ledger.open_transaction() as transaction:
        # No private key belongs in a repository.
        transaction.team.save_config(attrs.evolve(transaction.team.get_config(), private_key=None))
    overrun.settle(Usage(input_tokens=1_000, output_tokens=1_500))
    with closing(sqlite3.connect(installation.path / "ledger.sqlite3")) as ledger:
        ledger.execute("VACUUM INTO ?", [str(directory / "sample")])
    return (directory / "sample").read_bytes()


def get_sample_path(format_number):
    return ROOT / f"tests/fixtures/released/ledger-{format_number}.sqlite3.zst"


if __name__ == "__main__":
    get_sample_path(LATEST_FORMAT).write_bytes(zstd.compress(build_sample(Path(sys.argv[1])), 19))
