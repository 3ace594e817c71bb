"""Time `codex-api`'s daily commands as whole processes, and the SDK's calls, on a short and a long ledger."""

import argparse
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from ccxray_core import Usage
from codexbudget import Budget
from codexbudget.budget import MaxRates, Record, RequestState, Run
from history import print_medians, time_call, time_command
from policies import MODEL, build_policy_text
from processes import CODEX_API

COMMANDS = ("usage", "report", "session list", "reconcile", "grant --tokens 1", "policy show")
PRICES = {"input_usd_per_million": 2, "output_usd_per_million": 10}
USAGE = Usage(input_tokens=20_000, output_tokens=300)
REQUESTS_PER_RUN = 100


def fill_ledger(budget, request_count):
    """Append `request_count` settled requests, one for each minute until now."""
    with budget.installation.ledger.open_transaction() as transaction:
        for index in range(request_count):
            started_at, run_id = (
                time.time() - 60 * (request_count - index),
                f"run_{index // REQUESTS_PER_RUN}",
            )
            if index % REQUESTS_PER_RUN == 0:
                transaction.runs.save(
                    Run(id=run_id, started_at=started_at, folder="/code/project", agent="codex")
                )
            reservation = {
                "input_tokens": 20_000,
                "max_output_tokens": 1_000,
                "rates": MaxRates(2_000_000, 10_000_000),
            }
            times = {"started_at": started_at, "ended_at": started_at + 5, "deadline_at": started_at + 600}
            identity = {"id": f"req_{index}", "pool": "Daily", "model": MODEL, "run_id": run_id}
            transaction.append_record(
                Record(phase=RequestState.SETTLED, usage=USAGE, **identity, **reservation, **times)
            )


def reserve_and_settle(budget):
    with budget.hold(MODEL, input_tokens=20_000) as hold:
        hold.settle(USAGE)


def measure_commands(directory, request_count, rounds):
    policy = build_policy_text(daily_tokens=10**12, model=PRICES, spending={"monthly_usd": 10**6})
    environment = {"HOME": str(directory), "CODEX_API_HOME": str(directory / "state")}
    with closing(Budget.create(directory / "state", policy)) as budget:
        fill_ledger(budget, request_count)
        print(f"A ledger of {request_count:,} requests")
        print_medians(
            {
                name: [time_command([CODEX_API, *name.split()], environment)[1] for _ in range(rounds)]
                for name in COMMANDS
            }
        )
        calls = {
            "usage()": Budget.usage,
            "report()": Budget.report,
            "hold() and settle()": reserve_and_settle,
        }
        print_medians(
            {
                f"100 times {name}": [time_call(lambda c=call: [c(budget) for _ in range(100)])]
                for name, call in calls.items()
            }
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200_000, help="in the long ledger")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    for count in (100, options.requests):
        with tempfile.TemporaryDirectory() as scratch:
            measure_commands(Path(scratch), count, options.rounds)
