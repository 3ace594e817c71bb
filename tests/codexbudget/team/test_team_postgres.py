"""Several machines on one PostgreSQL ledger, including database and coordinator failures."""

import random
import threading
from collections import Counter
from contextlib import ExitStack, closing

import aiohttp
import anyio
import pytest

from ccxray_core import Usage
from ccxray_core.testing import Step
from codexbudget import Budget, BudgetError, Installation, Refused
from codexbudget.budget import Ask
from codexbudget.ledger import Ledger, PostgresStore
from codexbudget.team import Coordinator, Invitation, Limits, Team, move_ledger, start_team
from codexbudget.team_client import LAUNCH_HEADER, CoordinatorClient
from gateway_requests import build_request_body, get_refusal_code, post_request
from policies import MODEL, build_policy_text, get_pool_usage
from polling import wait_until
from postgres import PASSWORD, execute_sql, get_cluster
from processes import run_codex_api
from team_fixtures import (
    add_coordinator_installation,
    create_pinned_ssl_context,
    spend_tokens,
    start_coordinator_process,
)

pytestmark = pytest.mark.postgres

TOKEN_REQUEST = Ask(input_tokens=1_000, max_output_tokens=1_000, min_output_tokens=1_000)


@pytest.fixture
def engine():
    return "postgresql"


def test_second_machine_loads_policy_members_and_certificate_from_database(
    team_fixture, make_budget, provider
):
    unreviewed = Installation(team_fixture.home / "second")
    with pytest.raises(BudgetError, match="review_required"):
        start_team(unreviewed, database=team_fixture.database)
    assert not unreviewed.policy.exists()
    second_installation = add_coordinator_installation(team_fixture, "second")
    with Coordinator(second_installation, on_notice=team_fixture.notices.append) as coordinator:
        dev = team_fixture.open_member_gateway("dev", url=coordinator.url)
        assert post_request(dev).status_code == 200
        make_budget(daily_tokens=2_000)
        assert (
            get_refusal_code(post_request(dev)),
            second_installation.policy.approved().get_pool_ceiling("Daily"),
        ) == (
            "pool_exhausted",
            2_000,
        )

        make_budget(providers={"openai": {"base_url": f"{provider.url}/elsewhere/v1"}})
        assert get_refusal_code(post_request(dev)) == "review_required"
        assert not any("elsewhere" in request.path for request in provider.received)
        with pytest.raises(BudgetError, match="stale_edit"):
            second_installation.policy.apply(
                second_installation.policy.review(build_policy_text(daily_tokens=7_000))
            )
        add_coordinator_installation(team_fixture, "second")
        assert post_request(dev).status_code == 200


def test_refused_start_team_on_other_database_leaves_ledger_usable(team_fixture):
    other_budget, url = (
        Budget.create(team_fixture.home / "other", build_policy_text(daily_tokens=500)),
        get_cluster().create_database(),
    )
    start_team(other_budget.installation, database=url).installation.close()
    with pytest.raises(BudgetError, match="has another team"):
        start_team(team_fixture.owner.installation, database=url)
    assert get_pool_usage(team_fixture.owner).remaining == 10_000


def test_admission_uses_policy_replaced_during_token_count(team_fixture, provider):
    dev, second_installation, replaced_event = (
        team_fixture.open_member_gateway("dev"),
        add_coordinator_installation(team_fixture, "second"),
        threading.Event(),
    )

    def replace_policy():
        wait_until(lambda: provider.received)
        second_installation.policy.apply(
            second_installation.policy.review(build_policy_text(provider.base_url, daily_tokens=1_100))
        )
        replaced_event.set()

    provider.count_until = replaced_event.is_set
    (thread := threading.Thread(target=replace_policy)).start()
    assert get_refusal_code(post_request(dev)) == "pool_exhausted"
    thread.join()


@pytest.mark.parametrize("engine", ["sqlite"])
def test_team_move_copies_complete_ledger_to_postgresql(team_fixture, provider):
    dev, installation, url = (
        team_fixture.add_member("dev"),
        team_fixture.owner.installation,
        get_cluster().create_database(),
    )
    provider.play([Step(), Step(fault="cut")])
    with dev.gateway() as gateway:
        post_request(gateway), post_request(gateway)
    with pytest.raises(BudgetError, match="codex-api stop"):
        move_ledger(installation, url)
    team_fixture.coordinator.__exit__()
    reports_before = team_fixture.team.report(), team_fixture.owner.report(), installation.accounts.runs()
    with closing(Budget.open(clock=installation.clock)) as stale_budget:
        stale_budget.usage()
        assert "Moved" in run_codex_api("team", "move", "--database", url).stdout
        with pytest.raises(Refused, match="ledger_lost"):
            spend_tokens(stale_budget, 1)

    installation.reopen()
    assert isinstance(installation.store, PostgresStore)
    assert (
        team_fixture.team.report(),
        team_fixture.owner.report(),
        installation.accounts.runs(),
    ) == reports_before
    with Coordinator(installation, port=team_fixture.coordinator.port), dev.gateway() as gateway:
        assert post_request(gateway).status_code == 200
    assert execute_sql(url, "SELECT COUNT(*) FROM codexbudget.entries") == [(6,)]


@pytest.mark.parametrize("loss", ["dropped", "older copy", "another"])
def test_lost_or_replaced_database_refuses_requests_until_recovered(make_budget, loss):
    budget, url = make_budget(), get_cluster().create_database()
    installation, name = budget.installation, url.rpartition("/")[2]
    start_team(installation, database=url)
    installation.close()
    replacement = get_cluster().create_database(name if loss == "older copy" else "template0")
    if loss == "another":
        with closing(PostgresStore(replacement, installation.path / "elsewhere")) as store:
            store.create()
    spend_tokens(budget, 3_000)
    execute_sql(replacement, f"DROP DATABASE {name} WITH (FORCE)")
    execute_sql(
        get_cluster().get_url("postgres"), f"ALTER DATABASE {replacement.rpartition('/')[2]} RENAME TO {name}"
    )
    for _ in range(2):
        with pytest.raises(Refused, match=r"127\.0\.0\.1.*ledger_lost"):
            spend_tokens(budget, 1)
    installation.replace_lost_ledger({"Daily": 3_000})
    start_team(installation)
    assert get_pool_usage(budget).remaining == 7_000


@pytest.mark.parametrize(
    "url",
    [
        "{valid}x",
        "{valid}?nonsense=1",
        "mysql://owner:{password}@127.0.0.1/x",
        "{at_sign}",
        "{slash}",
        "{open_bracket}",
    ],
)
def test_database_url_errors_omit_password(budget, url):
    valid_url = get_cluster().get_url("absent")
    malformed_urls = {
        name: valid_url.replace(PASSWORD, f"a{character}{PASSWORD}")
        for name, character in (("at_sign", "@"), ("slash", "/"))
    }
    url = url.format(
        valid=valid_url,
        password=PASSWORD,
        open_bracket=valid_url.replace("127.0.0.1", "[127.0.0.1"),
        **malformed_urls,
    )
    with pytest.raises(BudgetError) as raised:
        start_team(budget.installation, database=url)
    assert PASSWORD not in str(raised.value)
    assert get_pool_usage(budget).remaining == 10_000


def test_hold_becomes_uncertain_when_lease_expires(team_fixture):
    installation = team_fixture.owner.installation
    store = PostgresStore(team_fixture.database, installation.path / "database.witness", lease_seconds=1)
    reservations = team_fixture.owner.create_reservation_manager()
    with closing(ledger := Ledger(store)):
        reservations.ledger = ledger
        reservation = reservations.create_reservation(MODEL, TOKEN_REQUEST)
        assert reservation.try_reserve()
        query = "SELECT renewed_at FROM codexbudget.leases"
        initial_renewal = execute_sql(team_fixture.database, query)
        wait_until(lambda: execute_sql(team_fixture.database, query) != initial_renewal)
        # Block the lease renewal, as if the machine were suspended.
        with store._lock:
            wait_until(lambda: get_pool_usage(team_fixture.owner).uncertain == 2_000)
        reservation.settle(Usage(input_tokens=1_000, output_tokens=7))
    assert (get_pool_usage(team_fixture.owner).uncertain, get_pool_usage(team_fixture.owner).settled) == (
        0,
        1_007,
    )


def test_hold_is_released_when_commit_acknowledgement_is_lost(team_fixture, monkeypatch):
    import psycopg

    team_fixture.coordinator.__exit__()
    reservation = team_fixture.owner.create_reservation_manager().create_reservation(MODEL, TOKEN_REQUEST)
    session = team_fixture.owner.installation.store._session
    execute_script = session.execute_script

    def drop_commit_acknowledgement(statements):
        rows = execute_script(statements)
        if statements == "COMMIT":
            raise psycopg.OperationalError("server closed the connection unexpectedly")
        return rows

    monkeypatch.setattr(session, "execute_script", drop_commit_acknowledgement)
    with pytest.raises(Refused, match="state_unavailable"):
        reservation.try_reserve()
    assert execute_sql(team_fixture.database, "SELECT phase FROM codexbudget.entries") == [("reserved",)]
    assert get_pool_usage(team_fixture.owner).remaining == 10_000
    assert [record.note for record in team_fixture.owner.report().recent] == ["it was never sent"]


MEMBER_COUNT, REQUEST_COUNT = 50, 5_000
POOL_TOKENS, PROJECT_TOKENS, MEMBER_TOKENS, SMALL_MEMBER_TOKENS = 3_900_000, 500_000, 150_000, 40_000


def test_limits_and_totals_stay_correct_after_coordinator_kill_and_database_crash(
    make_team_fixture, provider
):
    team_fixture = make_team_fixture(
        daily_tokens=POOL_TOKENS, controls={"repeated_errors": 0}, defaults={"max_wait_seconds": 1}
    )
    team_fixture.team.set_project("p0", Limits(daily={"Daily": PROJECT_TOKENS}))
    clients = {}
    for number in range(MEMBER_COUNT):
        name, tokens = f"m{number}", SMALL_MEMBER_TOKENS if number % 10 == 1 else MEMBER_TOKENS
        invitation = Invitation.read(team_fixture.invite(name, tokens, project=f"p{number % 5}"))
        invited_client = CoordinatorClient(invitation.url, invitation.certificate, invitation.secret)
        token = invited_client.call_rpc("join")["token"]
        clients[name] = CoordinatorClient(invitation.url, invitation.certificate, token)
    team_fixture.coordinator.__exit__()
    state_paths = [add_coordinator_installation(team_fixture, f"machine{number}").path for number in range(3)]

    # Each request names its member and its output tokens. A request with 0 output tokens never completes.
    billed_tokens, outcomes, unblock_event, restart_event = (
        Counter(),
        Counter(),
        threading.Event(),
        threading.Event(),
    )

    def build_step(request):
        name, output_tokens = request.body["input"].split()
        billed_tokens[name] += 1_000 + int(output_tokens)
        return Step(output_tokens=int(output_tokens), until=unblock_event if output_tokens == "0" else None)

    provider.play(build_step)

    async def send_request(session, url, name, output_tokens):
        launch_header = f'{{"id": "run_{int(name[1:]):012x}", "started_at": 0}}'.encode().hex()
        headers, body = (
            {**clients[name].auth_headers, LAUNCH_HEADER: launch_header},
            build_request_body(input=f"{name} {output_tokens}"),
        )
        try:
            async with session.post(f"{url}/v1/responses", json=body, headers=headers) as response:
                text = await response.text()
        except aiohttp.ClientError:
            return "lost"
        level = "project" if "Project " in text else None
        return (
            level or get_refusal_code(response) or ("completed" if "response.completed" in text else "lost")
        )

    async def run_member(session, name, urls):
        generator = random.Random(name)
        for _ in range(REQUEST_COUNT // MEMBER_COUNT):
            outcome = await send_request(session, generator.choice(urls), name, generator.randint(1, 200))
            outcomes[outcome] += 1
            # On a slow machine the database may be down for longer than a coordinator's timeout.
            if outcome == "state_unavailable":
                await wait_until_async(lambda: not restart_event.is_set())

    async def wait_until_async(condition):
        with anyio.fail_after(300):
            while not condition():
                await anyio.sleep(0.01)

    async def run_load(processes):
        urls, connector = (
            [process.url for process in processes],
            aiohttp.TCPConnector(ssl=create_pinned_ssl_context(clients["m0"].certificate), limit=0),
        )
        async with aiohttp.ClientSession(connector=connector) as session, anyio.create_task_group() as tasks:
            tasks.start_soon(send_request, session, urls[0], "m2", 0)
            await wait_until_async(lambda: billed_tokens)
            ((killed_owner_id,),) = execute_sql(team_fixture.database, "SELECT owner FROM codexbudget.leases")
            for name in clients:
                tasks.start_soon(run_member, session, name, urls)
            await wait_until_async(lambda: outcomes.total() > 1_000)
            processes[0].kill()
            del urls[0]
            # Shorten the killed coordinator's lease, which otherwise expires after 30 seconds.
            execute_sql(
                team_fixture.database,
                f"UPDATE codexbudget.leases SET seconds = 2 WHERE owner = '{killed_owner_id}'",
            )
            await wait_until_async(lambda: outcomes.total() > 2_000)
            restart_event.set()
            await anyio.to_thread.run_sync(get_cluster().crash)
            await anyio.to_thread.run_sync(get_cluster().start)
            restart_event.clear()

    with ExitStack() as stack:
        processes = [stack.enter_context(start_coordinator_process(path)) for path in state_paths]
        stack.callback(unblock_event.set)
        anyio.run(run_load, processes)
        # The killed coordinator's holds end when its lease expires, and the others write their own outcomes.
        wait_until(lambda: get_pool_usage(team_fixture.owner).reserved == 0, timeout_seconds=120)

    assert outcomes.total() == REQUEST_COUNT and outcomes["completed"] > 3_000, outcomes
    assert all(outcomes[level] for level in ("pool_exhausted", "project", "allocation_exhausted"))
    for name, tokens in list(billed_tokens.items()):
        billed_tokens[f"p{int(name[1:]) % 5}"] += tokens
    assert billed_tokens.setdefault("", provider.billed_tokens()) == sum(
        billed_tokens[name] for name in clients
    )

    def list_daily_lines():
        return [
            line for line in Team(team_fixture.owner.installation).report().lines if line.limit == "Daily"
        ]

    for line in list_daily_lines():
        assert billed_tokens[line.name] <= line.used + line.uncertain <= (line.allowance or POOL_TOKENS), line

    # Reconcile as the owner would: each billed request that the ledger did not settle has its own hold.
    report = team_fixture.owner.report(100_000)
    settled = {record.response_id for record in report.recent if record.usage}
    unsettled = [
        (request.body["input"].split()[0], row.input_tokens + row.output_tokens)
        for request, row in zip(provider.generations, provider.bill, strict=True)
        if row.response_id not in settled
    ]
    assert ("m2", 1_000) in unsettled
    for record in report.uncertain:
        billed_entry = next((entry for entry in unsettled if entry[0] == record.member), None)
        usage = unsettled.pop(unsettled.index(billed_entry))[1] if billed_entry else "unused"
        team_fixture.owner.installation.accounts.reconcile([record.id], usage, "the provider's bill")
    assert unsettled == []
    assert {
        line.name: line.used + line.uncertain + line.reserved for line in list_daily_lines()
    } == billed_tokens
