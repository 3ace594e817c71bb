"""Several gateway processes on one ledger, and `kill -9`."""

import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from ccxray_core.clock import SYSTEM_CLOCK
from ccxray_core.testing import Step
from codexbudget import Budget
from gateway_requests import build_request_body, create_client, get_refusal_code, post_request
from policies import MODEL, get_pool_usage
from polling import wait_until
from processes import serve_gateway

pytestmark = pytest.mark.subprocess


@pytest.fixture
def make_shared_budget(make_budget):
    """A function that applies a policy and opens the budget on the system clock, as other processes do."""

    def create_budget(**options):
        make_budget(**options)
        return Budget.open(clock=SYSTEM_CLOCK)

    return create_budget


def test_200_requests_over_3_gateways_stay_under_the_ceiling_and_match_the_bill(make_shared_budget, provider):
    budget, random_source = make_shared_budget(daily_tokens=100_000), random.Random(1)
    provider.input_tokens = None
    provider.play(
        lambda _: Step(
            output_tokens=random_source.randint(1, 1_500), delay_seconds=random_source.random() / 10
        )
    )
    barrier = threading.Barrier(200)

    def send_request(index):
        barrier.wait()
        return post_request(gateways[index % 3], input="word " * (index * 5), stream=bool(index % 4))

    with ExitStack() as stack, ThreadPoolExecutor(200) as executor:
        gateways = [stack.enter_context(serve_gateway()) for _ in range(3)]
        responses = list(executor.map(send_request, range(200)))
    assert {get_refusal_code(response) for response in responses} == {None, "pool_exhausted"}
    assert sum(response.status_code == 200 for response in responses) == len(provider.bill)
    assert 98_000 < provider.billed_tokens() <= 100_000
    pool_usage = get_pool_usage(budget)
    assert (pool_usage.settled, pool_usage.reserved, pool_usage.uncertain) == (provider.billed_tokens(), 0, 0)


def test_kill_during_token_count_leaves_no_hold_or_bill(make_shared_budget, provider):
    budget = make_shared_budget()
    provider.count_until = lambda: False
    with serve_gateway() as gateway, ThreadPoolExecutor() as executor:
        executor.submit(post_request, gateway)
        wait_until(lambda: provider.received)
        gateway.kill()
    assert (budget.report().recent, provider.bill) == ((), [])


def test_kill_between_reservation_and_send_leaves_hold_uncertain(make_shared_budget):
    budget = make_shared_budget()
    program = f"import codexbudget, os\nwith codexbudget.Budget.open().hold({MODEL!r}, input_tokens=1000):\n"
    assert subprocess.run([sys.executable, "-c", program + " os.kill(os.getpid(), 9)"]).returncode == -9
    assert [record.held_tokens for record in budget.report().uncertain] == [2_000]


@pytest.mark.parametrize("stream", [False, True], ids=["before the response", "in the stream"])
def test_kill_in_flight_leaves_hold_uncertain_after_restart(make_shared_budget, provider, stream):
    budget = make_shared_budget(daily_tokens=3_000)
    provider.play([Step(until=threading.Event())])
    with serve_gateway() as gateway, ThreadPoolExecutor() as executor:
        request = executor.submit(post_request, gateway, stream=stream)
        wait_until(lambda: provider.bill)
        assert (get_pool_usage(budget).reserved, get_pool_usage(budget).uncertain) == (2_000, 0)
        gateway.kill()
    assert isinstance(request.exception(), httpx.TransportError)
    with serve_gateway() as gateway:
        assert get_refusal_code(post_request(gateway)) == "pool_exhausted"
    assert (get_pool_usage(budget).reserved, get_pool_usage(budget).uncertain) == (0, 2_000)


def test_kill_after_terminal_event_finds_hold_already_settled(make_shared_budget):
    budget = make_shared_budget()
    with serve_gateway() as gateway, create_client(gateway.url, gateway.token) as client:
        request = client.build_request("POST", "/v1/responses", json=build_request_body())
        next(line for line in client.send(request, stream=True).iter_lines() if "response.completed" in line)
        gateway.kill()
    assert (get_pool_usage(budget).settled, get_pool_usage(budget).uncertain) == (1_050, 0)


def test_random_kills_never_leave_ledger_below_the_bill(make_shared_budget, provider):
    budget, random_source = make_shared_budget(daily_tokens=10**9), random.Random(2)

    def send_requests(gateway):
        with create_client(gateway.url, gateway.token) as client:
            for _ in range(2_000):
                client.post("/v1/responses", json=build_request_body())

    for _ in range(6):
        with serve_gateway() as gateway, ThreadPoolExecutor() as executor:
            target_count = len(provider.bill) + random_source.randint(1, 30)
            for _ in range(4):
                executor.submit(send_requests, gateway)
            wait_until(lambda target_count=target_count: len(provider.bill) >= target_count)
            gateway.kill()
            gateway.wait()
        pool_usage = get_pool_usage(budget)
        assert pool_usage.reserved == 0
        assert pool_usage.settled <= provider.billed_tokens() <= pool_usage.settled + pool_usage.uncertain
    budget.installation.check_ledger()


def test_forked_child_holds_under_its_own_owner_id(make_shared_budget):
    budget = make_shared_budget()
    program = f"""
import codexbudget, os
budget = codexbudget.Budget.open()
with budget.hold({MODEL!r}, input_tokens=1) as hold:
    if os.fork() == 0:
        budget.hold({MODEL!r}, input_tokens=500).__enter__()
        os._exit(0)
    os.wait()
    pool_usage = budget.usage().pools[0]
    print(pool_usage.reserved, pool_usage.uncertain)
    hold.release()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1001 1500\n"
    assert len(budget.report().uncertain) == 1
