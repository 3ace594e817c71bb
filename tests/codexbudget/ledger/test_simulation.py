"""A seeded simulation of gateways with crashes, sleep, lost responses and wrong clocks, on a real ledger.

The provider bills each request at a random time from its dispatch until a minute after its end. After every
step, two invariants are checked for each day, month and run, and for the organisation, the project and each
member: the bill in tokens and in dollars is within the ceiling plus grants, and the ledger shows no less than
the bill. A seed reproduces its failure.
"""

import random
import re
from collections import Counter
from math import ceil
from types import SimpleNamespace

import pytest

from ccxray_core import Usage
from ccxray_core.testing import FakeClock
from codexbudget import Budget, Refused
from codexbudget.budget import Ask, Run, get_utc_day
from codexbudget.gate import ProviderTime
from codexbudget.ledger import LedgerTransaction
from codexbudget.team import Invitation, Limits, start_team
from codexbudget.team._member_service import MemberService
from codexbudget.team._snapshot import hash_token
from policies import MODEL, build_policy_text
from postgres import ENGINES, configure_ledger_engine

CEILING, DAY, DEADLINE = 12_000, 86_400, 600
DAILY_USD, MONTHLY_USD, RUN_TOKENS = 45_000, 200_000, 20_000
PRICES = {
    "input_usd_per_million": 2,
    "cached_input_usd_per_million": 0.5,
    "cache_write_usd_per_million": 3,
    "output_usd_per_million": 10,
}
MEMBERS, MEMBER_TOKENS, MEMBER_USD, PROJECT_TOKENS = ("dev", "ops"), 5_000, 70_000, 8_000
START = "2027-03-25T23:00:00Z"


def compute_cost_micro_usd(usage):
    input_cost = 2 * usage.input_tokens + usage.cache_read_tokens / 2 + 3 * usage.cache_write_tokens
    return ceil(input_cost) + 10 * usage.output_tokens


class Simulation:
    """Three gateways with their own clocks on one team ledger, and the provider's true bill."""

    def __init__(self, path, seed, engine="sqlite"):
        configure_ledger_engine(engine, path)
        self.path, self.random = path, random.Random(seed)
        self.provider_clock = FakeClock(START)
        self.clocks = [FakeClock(START) for _ in range(3)]
        spending = {"daily_usd": DAILY_USD / 1e6, "monthly_usd": MONTHLY_USD / 1e6}
        policy = build_policy_text(daily_tokens=CEILING, model=PRICES, spending=spending)
        self.observer = Budget.create(path, policy, clock=self.provider_clock)
        self.team, self.token_hashes = start_team(self.observer.installation), {}
        self.team.set_defaults(Limits(daily={"Daily": MEMBER_TOKENS}, monthly_usd=MEMBER_USD / 1e6))
        self.team.set_project("web", Limits(daily={"Daily": PROJECT_TOKENS}))
        for name in MEMBERS:
            self.team.add_member(name, project="web", url="https://127.0.0.1:1", invite=path / name)
            join_result = MemberService(self.observer.installation, str).redeem_invitation(
                Invitation.read(path / name).secret
            )
            self.token_hashes[name] = hash_token(join_result["token"])
        self.team_bills, self.transferred_tokens = Counter(), Counter()
        self.gateways = [self.open_gateway(gateway_index) for gateway_index in range(3)]
        self.requests, self.billed_usage_by_request, self.event_counts = [], {}, Counter()
        self.token_bills, self.daily_usd_bills, self.monthly_usd_bills, self.run_bill = (
            Counter(),
            Counter(),
            Counter(),
            0,
        )
        self.token_grants, self.daily_usd_grants, self.monthly_usd_grants = Counter(), Counter(), Counter()
        self.run_grant = 0

    def open_gateway(self, gateway_index):
        return Budget.open(self.path, clock=self.clocks[gateway_index], on_notice=lambda notice: None)

    def choose_request(self, *phases):
        candidates = [request for request in self.requests if request.phase in phases]
        return self.random.choice(candidates) if candidates else None

    def count_request(self):
        gateway_index = self.random.randrange(3)
        clock = self.clocks[gateway_index]
        request_uptime, provider_timestamp = clock.uptime(), int(self.provider_clock.now())
        self.advance_clocks(self.random.choice([0, 0, 0, 1, 90]))
        ask = Ask(input_tokens=self.random.randint(1, 2_500), max_output_tokens=1_000, min_output_tokens=200)
        run = (
            Run(id="run_1", started_at=provider_timestamp, ceilings={"tokens": RUN_TOKENS})
            if gateway_index == 0
            else None
        )
        member, gateway = (
            self.random.choice([*MEMBERS, *MEMBERS, None]) if gateway_index else None,
            self.gateways[gateway_index],
        )
        reservations = (
            MemberService(gateway.installation, str).create_reservation_manager(self.token_hashes[member])
            if member
            else gateway.create_reservation_manager(run)
        )
        reservation = reservations.create_reservation(
            MODEL, ask, ProviderTime(provider_timestamp, request_uptime, clock.uptime())
        )
        self.requests.append(
            SimpleNamespace(
                gateway_index=gateway_index, member=member, reservation=reservation, phase="counted"
            )
        )

    def reserve_request(self):
        if request := self.choose_request("counted"):
            try:
                request.phase = "held" if request.reservation.try_reserve() else "counted"
                self.event_counts[request.phase] += 1
            except Refused as refusal:
                level = re.match(r"(Member|Project)?", refusal.message)[0].lower()
                if "monthly" in refusal.message:
                    event = f"{level or 'organisation'} month exhausted"
                else:
                    event = f"{level} allocation exhausted" if level else refusal.code.value
                self.remove_request(request, event)

    def send_request(self):
        if not (request := self.choose_request("held")):
            return
        if request.reservation.remaining_seconds <= 0:
            request.reservation.release("its deadline passed during system sleep")
            self.remove_request(request, "never sent")
            return
        record = request.reservation.record
        output_tokens = self.random.choice(
            [record.max_output_tokens, self.random.randint(0, record.max_output_tokens)]
        )
        input_counts = {"input_tokens": 0, "cache_read_tokens": 0, "cache_write_tokens": 0}
        request.usage = Usage(
            output_tokens=output_tokens,
            **input_counts | {self.random.choice(list(input_counts)): record.input_tokens},
        )
        request.phase, request.sent_at = "sent", self.provider_clock.now()
        request.deadline_at = request.sent_at + request.reservation.remaining_seconds

    def bill_request(self, request, *, is_end_observed):
        ended_at = (
            min(self.provider_clock.now(), request.deadline_at) if is_end_observed else request.deadline_at
        )
        day = get_utc_day(self.random.choice([request.sent_at, ended_at, ended_at + 58]))
        self.token_bills[day] += request.usage.total_tokens
        self.daily_usd_bills[day] += compute_cost_micro_usd(request.usage)
        self.monthly_usd_bills[day.replace(day=1)] += compute_cost_micro_usd(request.usage)
        self.run_bill += request.usage.total_tokens * (request.gateway_index == 0)
        if request.member:
            for name in (request.member, "web"):
                self.team_bills[name, "Daily", day] += request.usage.total_tokens
            self.team_bills[request.member, "monthly_usd", day.replace(day=1)] += compute_cost_micro_usd(
                request.usage
            )
        self.billed_usage_by_request[request.reservation.record.id] = request.usage
        self.event_counts["billed in a later month"] += day.month != get_utc_day(request.sent_at).month
        self.event_counts["billed on a later day"] += day != get_utc_day(request.sent_at)

    def finish_request(self):
        if not (request := self.choose_request("sent")):
            return
        outcome = self.random.choice(["settled"] * 5 + ["rejected", "disconnected"])
        if outcome == "rejected":
            request.reservation.release("a 4xx")
        elif outcome == "settled":
            self.bill_request(request, is_end_observed=True)
            request.reservation.settle(request.usage)
        else:
            self.bill_request(request, is_end_observed=False)
            request.reservation.mark_uncertain("the client disconnected, and the grace period expired")
        self.remove_request(request, outcome)

    def crash_gateway(self):
        gateway_index = self.random.randrange(3)
        for request in [request for request in self.requests if request.gateway_index == gateway_index]:
            if request.phase == "sent":
                self.bill_request(request, is_end_observed=False)
            self.remove_request(request, f"crashed while {request.phase}")
        self.gateways[gateway_index].close()
        self.gateways[gateway_index] = self.open_gateway(gateway_index)

    def reconcile_request(self):
        for record in self.observer.report(0).uncertain[:1]:
            usage = self.billed_usage_by_request.get(record.id)
            usd = compute_cost_micro_usd(usage) / 1e6 if usage and self.random.random() < 0.5 else None
            verdict = self.random.choice([usage.total_tokens if usage else "unused", "used"])
            self.observer.installation.accounts.reconcile(
                [record.id], verdict, "the provider's bill", usd=usd
            )
            self.event_counts["reconciled"] += 1

    def add_grant(self):
        accounts, amount = self.observer.installation.accounts, self.random.randint(1, 5_000)
        kind = self.random.choice(["tokens", "usd", "run"])
        if kind == "tokens":
            self.token_grants[accounts.grant(tokens=amount).date] += amount
        elif kind == "usd":
            day = accounts.grant(usd=amount / 1e6).date
            self.daily_usd_grants[day] += amount
            self.monthly_usd_grants[day.replace(day=1)] += amount
        elif accounts.runs(1):
            accounts.grant(tokens=amount, run="run_1")
            self.run_grant += amount
        self.event_counts["granted"] += 1

    def transfer_tokens(self):
        (source, recipient), amount = self.random.sample(MEMBERS, 2), self.random.randint(1, 3_000)
        try:
            self.team.transfer(source=source, to=recipient, tokens={"Daily": amount})
        except Refused:
            self.event_counts["transfer refused"] += 1
            return
        day = self.observer.usage().date
        self.transferred_tokens.update({(source, day): -amount, (recipient, day): amount})
        self.event_counts["transferred"] += 1

    def remove_request(self, request, event):
        self.requests.remove(request)
        self.event_counts[event] += 1

    def advance_clocks(self, seconds):
        for clock in (self.provider_clock, *self.clocks):
            clock.advance(seconds)

    def advance_briefly(self):
        self.advance_clocks(self.random.choice([1, 5, 40, 200]))

    def advance_to_near_midnight(self):
        seconds_to_midnight = -self.provider_clock.now() % DAY
        seconds_before_midnight = self.random.choice([5, 70, DEADLINE, DEADLINE + 70, DAY // 2])
        self.advance_clocks((seconds_to_midnight - seconds_before_midnight) % DAY)

    def step_local_clock(self):
        self.random.choice(self.clocks).step(
            self.random.choice([-1, 1]) * self.random.choice([90, DAY, 40 * DAY])
        )

    def check_budget_invariants(self):
        for day in sorted(self.token_bills)[-3:]:
            month = day.replace(day=1)
            bills = [
                (self.token_bills[day], CEILING + self.token_grants[day]),
                (self.daily_usd_bills[day], DAILY_USD + self.daily_usd_grants[day]),
                (self.monthly_usd_bills[month], MONTHLY_USD + self.monthly_usd_grants[month]),
                (self.run_bill, RUN_TOKENS + self.run_grant),
            ]
            for limit_usage, (bill, allowance) in zip(
                self.observer.usage(day, run="run_1").limits, bills, strict=False
            ):
                assert bill <= allowance, f"the bill for {limit_usage.id} on {day} is over the ceiling"
                assert limit_usage.settled + limit_usage.uncertain + limit_usage.carried >= bill, (
                    f"{limit_usage.id} on {day} is below the bill"
                )

    def check_team_invariants(self):
        for day in sorted(self.token_bills)[-2:]:
            for line in self.team.report(day).lines:
                if line.level != "organisation" and line.allowance is not None:
                    is_daily = line.limit == "Daily"
                    bill = self.team_bills[line.name, line.limit, day if is_daily else day.replace(day=1)]
                    tokens = (
                        MEMBER_TOKENS + self.transferred_tokens[line.name, day]
                        if line.name in MEMBERS
                        else PROJECT_TOKENS
                    )
                    assert bill <= (tokens if is_daily else MEMBER_USD), (
                        f"{line} on {day} is over the ceiling"
                    )
                    assert line.used + line.uncertain >= bill, f"{line} on {day} is below the bill"

    def run(self, step_count):
        """Run `step_count` random actions, checking the invariants, and return the count of each event."""
        weights = {
            self.count_request: 18,
            self.reserve_request: 24,
            self.send_request: 20,
            self.finish_request: 14,
            self.advance_briefly: 12,
        }
        weights |= {
            self.crash_gateway: 2,
            self.advance_to_near_midnight: 2,
            self.step_local_clock: 4,
            self.reconcile_request: 4,
            self.add_grant: 2,
        }
        weights |= {self.transfer_tokens: 2}
        try:
            for action in self.random.choices(list(weights), list(weights.values()), k=step_count):
                action()
                self.check_budget_invariants()
                if action in (
                    self.finish_request,
                    self.crash_gateway,
                    self.reconcile_request,
                    self.transfer_tokens,
                ):
                    self.check_team_invariants()
        finally:
            for budget in (self.observer, *self.gateways):
                budget.close()
        return self.event_counts


# Each seed must produce these events at least three times, so that its invariants are not vacuous.
COMMON_EVENTS = (
    *("counted", "settled", "disconnected", "never sent", "reconciled", "granted", "transferred"),
    *("spending_limit", "member allocation exhausted"),
)
# The rarer events, each listed under a seed that must also produce it at least three times.
RARE_EVENTS_BY_SEED = {
    0: ("pool_exhausted", "run_limit", "project allocation exhausted", "organisation month exhausted"),
    1: ("crashed while sent", "transfer refused"),
    2: ("crashed while held",),
    3: ("billed on a later day",),
    6: ("member month exhausted", "billed in a later month"),
}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_invariants_hold_after_every_step(tmp_path, seed):
    event_counts = Simulation(tmp_path, seed).run(1_000)
    expected_events = (*COMMON_EVENTS, *RARE_EVENTS_BY_SEED.get(seed, ()))
    assert [event for event in expected_events if event_counts[event] < 3] == []


@pytest.mark.postgres
@pytest.mark.parametrize("seed", [10, 11])
def test_invariants_hold_on_postgresql_with_same_events_as_sqlite(tmp_path, seed):
    sqlite_counts, postgresql_counts = (Simulation(tmp_path / name, seed, name).run(600) for name in ENGINES)
    assert postgresql_counts == sqlite_counts
    assert postgresql_counts["settled"] > 10


@pytest.mark.slow
def test_simulation_fails_when_holds_in_flight_are_ignored(tmp_path, monkeypatch):
    read_charges = LedgerTransaction.read_charges
    monkeypatch.setattr(
        LedgerTransaction,
        "read_charges",
        lambda *arguments: [
            charge for charge in read_charges(*arguments) if getattr(charge, "bucket", "") != "reserved"
        ],
    )
    with pytest.raises(AssertionError, match="over the ceiling"):
        for seed in range(20):
            Simulation(tmp_path / str(seed), seed).run(1_000)
