"""Measures the team requests that the ledger admits and settles per second, by engine and ledger size.

Each request is a member's, in a run, under token and dollar limits at every level. It covers authentication,
the hold and its settlement, both synced to disk, and no HTTP. Rounds on the two ledgers alternate.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from ccxray_core import Usage
from codexbudget import Budget
from codexbudget.budget import Ask
from codexbudget.team import Invitation, Limits, start_team
from codexbudget.team._member_service import MemberService
from codexbudget.team._snapshot import hash_token
from policies import MODEL, build_policy_text
from postgres import ENGINES, configure_ledger_engine

MEMBERS, ROWS_PER_RUN, ROWS_PER_COMMIT = 50, 200, 250_000
HIGH_LIMITS = Limits(daily={"Daily": 10**11}, monthly_usd=10**6)
POLICY = build_policy_text(
    daily_tokens=10**12,
    model={"input_usd_per_million": 2, "output_usd_per_million": 10},
    spending={"daily_usd": 10**7},
    controls={"max_requests": 10**9},
)
ASK = Ask(input_tokens=20_000, max_output_tokens=1_000, min_output_tokens=200)
USAGE = Usage(input_tokens=20_000, output_tokens=300)

# Two rows a request, in runs of 100 requests, on days long past. The ids sort before today's.
NUMBERS = "WITH RECURSIVE n(i) AS (SELECT {0} UNION ALL SELECT i + {2} FROM n WHERE i + {2} < {1})"
ENTRIES = f"""INSERT INTO entries (request_id, phase, pool, model, started_at, deadline_at,
    counted_input_tokens, max_output_tokens, holds_usd, run_id, project, member) {NUMBERS}
    SELECT 'req_' || (1000000000 + i / 2), CASE i % 2 WHEN 0 THEN 'reserved' ELSE 'released' END, 'Daily',
    '{MODEL}', i, i + 600, 20000, 1000, 0, 'run_' || (1000000000 + i / {ROWS_PER_RUN}), 'p0',
    'm' || (i / {ROWS_PER_RUN} % {MEMBERS}) FROM n"""
RUNS = f"""INSERT INTO runs (id, recency, started_at, member) {NUMBERS}
    SELECT 'run_' || (1000000000 + i / {ROWS_PER_RUN}), -1 - i, i,
    'm' || (i / {ROWS_PER_RUN} % {MEMBERS}) FROM n"""
TOTALS = f"""INSERT INTO totals {NUMBERS}
    SELECT span, 'run:run_' || (1000000000 + i / {ROWS_PER_RUN}), 'Daily', '{MODEL}', 'settled', 1, 1, 1, 0
    FROM n, (SELECT 'run' AS span UNION ALL SELECT '2020-01-01') AS spans"""


class LedgerBenchmark:
    def __init__(self, directory, engine, rows):
        configure_ledger_engine(engine, directory)
        self.budget = Budget.create(directory, POLICY)
        installation = self.budget.installation
        team = start_team(installation)
        team.set_defaults(HIGH_LIMITS)
        self.member_service, self.members = MemberService(installation, str), []
        for index in range(MEMBERS):
            name, project = f"m{index}", f"p{index % 5}"
            team.set_project(project, HIGH_LIMITS)
            team.add_member(name, project=project, url="https://127.0.0.1:1", invite=directory / name)
            token = hash_token(
                self.member_service.redeem_invitation(Invitation.read(directory / name).secret)["token"]
            )
            launch = json.dumps({"id": f"run_{index:012x}", "started_at": 0}).encode().hex()
            self.member_service.refresh_snapshot()
            self.members.append((token, self.member_service.create_reservation_manager(token, launch)))
        for start in range(0, rows, ROWS_PER_COMMIT):
            with installation.ledger.open_transaction() as transaction:
                for statement, step in ((ENTRIES, 1), (RUNS, ROWS_PER_RUN), (TOTALS, ROWS_PER_RUN)):
                    transaction.execute(statement.format(start, min(rows, start + ROWS_PER_COMMIT), step))

    def admit_request(self, index):
        token, reservations = self.members[index % MEMBERS]
        started = time.perf_counter()
        self.member_service.refresh_snapshot().authenticate_member(token)
        reservation = reservations.create_reservation(MODEL, ASK, session_id="session")
        assert reservation.try_reserve()
        admitted = time.perf_counter()
        reservation.settle(USAGE)
        return admitted - started

    def run_round(self, requests, clients):
        """Return the requests per second, the CPU ms per request, and one client's admission time in ms."""
        with ThreadPoolExecutor(clients) as threads:
            started, cpu = time.perf_counter(), time.process_time()
            list(threads.map(self.admit_request, range(requests)))
            seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
        return (
            requests / seconds,
            1000 * cpu / requests,
            1000 * statistics.median(map(self.admit_request, range(50))),
        )

    def close(self):
        self.budget.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000, help="of the long ledger; 10000000 takes 6 GB")
    parser.add_argument("--engine", choices=ENGINES, action="append")
    parser.add_argument("--clients", type=int, default=40, help="threads; a coordinator has 40")
    parser.add_argument("--requests", type=int, default=1_000, help="in a round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"{'engine':12}{'rows':>12}{'a second':>10}{'CPU ms each':>13}{'alone, ms':>11}   (medians)")
    for engine in options.engine or ENGINES:
        with (
            tempfile.TemporaryDirectory() as scratch,
            closing(LedgerBenchmark(Path(scratch, "short"), engine, 1_000)) as short,
            closing(LedgerBenchmark(Path(scratch, "long"), engine, options.rows)) as long,
        ):
            rounds = [
                [bench.run_round(options.requests, options.clients) for bench in (short, long)]
                for _ in range(options.rounds)
            ]
        for rows, results in zip((1_000, options.rows), zip(*rounds, strict=True), strict=True):
            rate, cpu, single_client_ms = map(statistics.median, zip(*results, strict=True))
            print(f"{engine:12}{rows:12,}{rate:10,.0f}{cpu:13.2f}{single_client_ms:11.2f}", flush=True)


if __name__ == "__main__":
    main()
