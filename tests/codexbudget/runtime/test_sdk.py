"""`Budget`, `Hold` and `Gateway`, as an SDK user calls them."""

import asyncio
import importlib
import pkgutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import anyio
import openai
import pytest

import ccxray_core
import codexbudget
from ccxray_core.testing import Step
from codexbudget import Budget, BudgetError, Gateway, Hold, PolicyError, Refused, Usage
from codexbudget.runtime import LaunchOptions
from gateway_requests import get_refusal_code, post_request
from policies import KEY, MODEL, build_policy_text, get_pool_usage

USAGE = Usage(input_tokens=100, output_tokens=20)


@pytest.fixture
def anyio_backend():
    return "asyncio"


def test_open_before_setup_raises_and_creates_no_files(home):
    with pytest.raises(Refused, match="not_set_up"):
        Budget.open()
    assert list(home.iterdir()) == []


def test_create_again_preserves_usage_and_stores_no_key(tmp_path):
    (tmp_path / "policy.toml").write_text(build_policy_text())
    for policy in (build_policy_text(), tmp_path / "policy.toml", str(tmp_path / "policy.toml")):
        budget = Budget.create(tmp_path / "budget", policy, api_key=KEY)
        with budget.hold(MODEL, input_tokens=100) as hold:
            hold.settle(USAGE)
    assert budget.report().recent[0].usage == USAGE
    assert not any(
        KEY.encode() in path.read_bytes() for path in (tmp_path / "budget").glob("*.*") if path.is_file()
    )
    assert len(budget.report().recent) == 3


def test_unsettled_hold_is_uncertain_until_settled_later(budget):
    with (
        pytest.raises(ZeroDivisionError),
        budget.hold(MODEL, input_tokens=1_200, max_output_tokens=800) as hold,
    ):
        assert get_pool_usage(budget).reserved == 2_000
        raise ZeroDivisionError
    assert get_pool_usage(budget).uncertain == 2_000
    hold.settle({"input_tokens": 1_200, "output_tokens": 1})
    assert (get_pool_usage(budget).uncertain, get_pool_usage(budget).settled) == (0, 1_201)


def test_settle_without_token_counts_raises_and_leaves_hold_uncertain(budget):
    with pytest.raises(ValueError, match="input_tokens"), budget.hold(MODEL, input_tokens=1) as hold:
        hold.settle(None)
    assert get_pool_usage(budget).uncertain == 1_001


def test_explicit_output_cap_shrinks_only_with_min_output_tokens(make_budget):
    budget = make_budget(daily_tokens=600)
    for output_cap, code in ((800, "pool_exhausted"), (1_001, "output_cap_exceeded")):
        with (
            pytest.raises(Refused, match=code),
            budget.hold(MODEL, input_tokens=100, max_output_tokens=output_cap),
        ):
            pass
    with budget.hold(MODEL, input_tokens=100, max_output_tokens=800, min_output_tokens=300) as hold:
        assert hold.max_output_tokens == 500
    with pytest.raises(ValueError, match="input_tokens"):
        budget.hold(MODEL, input_tokens=-1)


def test_concurrent_holds_from_threads_never_exceed_the_pool(make_budget):
    budget = make_budget(daily_tokens=3_000)

    def try_hold(_):
        try:
            with budget.hold(MODEL, input_tokens=100, max_output_tokens=20) as hold:
                hold.settle(USAGE)
        except Refused:
            return False
        return True

    with ThreadPoolExecutor(16) as executor:
        assert sum(executor.map(try_hold, range(60))) == 25
    assert get_pool_usage(budget).remaining == 0


# OpenAI's client starts a process to identify the platform.
@pytest.mark.subprocess
@pytest.mark.anyio
async def test_gateway_and_hold_work_inside_a_running_event_loop(budget):
    with budget.gateway() as gateway:
        assert post_request(gateway).status_code == 200
    async with (
        budget.gateway() as gateway,
        openai.AsyncOpenAI(base_url=gateway.base_url, api_key=gateway.token) as client,
        budget.hold(MODEL, input_tokens=1_000) as hold,
    ):
        hold.settle((await client.responses.create(model=MODEL, input="Hi")).usage)
    assert get_pool_usage(budget).settled == 3 * 1_050


def test_cancelled_asyncio_hold_leaves_nothing_reserved(budget):
    """`Task.cancel` ignores anyio's shields, so this test uses asyncio directly."""

    async def enter_and_wait():
        async with budget.hold(MODEL, input_tokens=1, max_output_tokens=1):
            await asyncio.sleep(60)

    async def main():
        for iteration_count in range(30):
            task = asyncio.create_task(enter_and_wait())
            for _ in range(iteration_count):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    asyncio.run(main())
    assert get_pool_usage(budget).reserved == 0


@pytest.mark.subprocess
def test_openai_client_never_retries_uncertain_or_refused_request(make_budget, provider):
    provider.play([Step(status=500), Step(fault="cut")])
    with (
        make_budget(daily_tokens=4_000).gateway() as gateway,
        openai.OpenAI(base_url=gateway.base_url, api_key=gateway.token) as client,
    ):
        with pytest.raises(openai.InternalServerError):
            client.responses.create(model=MODEL, input="Hi")
        with pytest.raises(openai.APIError, match="outcome_uncertain"):
            list(client.responses.create(model=MODEL, input="Hi", stream=True))
        with pytest.raises(openai.APIStatusError, match="tokens left") as caught:
            client.responses.create(model=MODEL, input="Hi")
    assert (caught.value.status_code, caught.value.code) == (402, "pool_exhausted")
    assert (len(provider.received), len(provider.generations)) == (5, 2)


def test_free_only_gateway_sends_only_while_evidence_is_valid(make_budget, provider, clock):
    budget = make_budget(billing="free-only")
    with budget.gateway() as gateway:
        assert (get_refusal_code(post_request(gateway)), provider.received) == ("free_use_unverified", [])
        budget.installation.billing.record_attestation(
            budget.policy, evidence="the data controls page", days=1
        )
        assert post_request(gateway).status_code == 200
        make_budget(billing="free-only", daily_tokens=20_000)
        assert "policy has changed" in post_request(gateway).text
        make_budget(billing="free-only")
        clock.advance(86_400)
        assert "expired" in post_request(gateway).text


def test_gateway_raises_when_port_is_in_use(budget, gateway):
    with pytest.raises(BudgetError, match="already in use"), budget.gateway(port=gateway.port):
        pass


def test_stop_all_stops_gateway_while_its_block_is_open(budget, gateway):
    result = budget.installation.runs.stop_all()
    assert (len(result.stopped_ids), result.running_ids, gateway.wait(5)) == (1, (), True)


def test_every_lazy_import_of_a_package_resolves():
    for package in (codexbudget, ccxray_core):
        names = [
            f"{package.__name__}.{submodule.name}" for submodule in pkgutil.iter_modules(package.__path__)
        ]
        for module in (package, *map(importlib.import_module, names)):
            for name in {*vars(module), *getattr(module, "__all__", ())}:
                assert hasattr(module, name), f"{module.__name__}.{name}"


@pytest.mark.subprocess
def test_usage_loads_no_http_stack_or_docker_client(budget):
    program = "import sys, codexbudget; codexbudget.Budget.open().usage(); print(*sys.modules)"
    loaded_modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "sqlite3" in loaded_modules
    assert not loaded_modules & {
        "aiohttp",
        "anyio",
        "asyncio",
        "cattrs",
        "click",
        "docker",
        "http",
        "httpx",
        "tomlkit",
    }


def test_asyncio_cancellation_during_startup_stops_the_gateway(budget):
    startup_began, startup_may_end = threading.Event(), threading.Event()

    @asynccontextmanager
    async def block_startup(_launch):
        startup_began.set()
        await anyio.to_thread.run_sync(startup_may_end.wait, 20)
        yield

    gateway = Gateway(budget, launch_options=LaunchOptions(open_services=block_startup))

    async def cancel_entry():
        task = asyncio.create_task(gateway.__aenter__())
        assert await asyncio.to_thread(startup_began.wait, 20)
        task.cancel()
        startup_may_end.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await asyncio.to_thread(gateway.wait, 20)

    asyncio.run(cancel_entry())
    assert budget.installation.runs.list_running() == []


@pytest.mark.parametrize("max_output_tokens", [1_000, None])
def test_hold_with_zero_min_output_tokens_shrinks_to_the_remaining_tokens(make_budget, max_output_tokens):
    budget = make_budget(daily_tokens=100)
    with budget.hold(
        MODEL, input_tokens=10, max_output_tokens=max_output_tokens, min_output_tokens=0
    ) as hold:
        assert hold.max_output_tokens == 90


@pytest.mark.parametrize("name", ["input_tokens", "max_output_tokens", "min_output_tokens"])
@pytest.mark.parametrize("value", [False, True, 0.0, "", -1, 10**15 + 1])
def test_hold_rejects_token_count_that_is_not_an_integer_in_range(budget, name, value):
    with pytest.raises(ValueError, match=f"{name} must be an integer"):
        budget.hold(MODEL, **{"input_tokens": 1, name: value})


@pytest.mark.parametrize("directory_name", ["a=b", "a = b\nc"])
def test_create_reads_policy_path_that_contains_an_equals_sign(tmp_path, directory_name):
    policy_path = tmp_path / directory_name / "policy.toml"
    policy_path.parent.mkdir()
    policy_path.write_text(build_policy_text(daily_tokens=4_321))
    with Budget.create(tmp_path / "budget", str(policy_path)) as budget:
        assert get_pool_usage(budget).ceiling == 4_321


def test_create_reports_missing_policy_path_that_contains_an_equals_sign(tmp_path):
    with pytest.raises(PolicyError, match="cannot be read"):
        Budget.create(tmp_path / "budget", str(tmp_path / "a=b/policy.toml"))


def test_budget_block_closes_the_ledger_on_exit(budget, clock):
    with Budget.open(clock=clock) as second_budget:
        second_budget.hold(MODEL, input_tokens=1).__enter__()
        assert get_pool_usage(budget).reserved == 1_001
    assert (get_pool_usage(budget).reserved, get_pool_usage(budget).uncertain) == (0, 1_001)


@pytest.mark.parametrize("name", ["port", "token", "url", "base_url", "run_id"])
def test_gateway_property_raises_before_entry_and_is_readable_after_exit(budget, name):
    gateway = budget.gateway()
    with pytest.raises(RuntimeError, match="use it in a `with` block"):
        getattr(gateway, name)
    with gateway:
        value = getattr(gateway, name)
    assert getattr(gateway, name) == value


@pytest.mark.parametrize(
    "use_hold",
    [
        lambda hold: hold.id,
        lambda hold: hold.max_output_tokens,
        lambda hold: hold.settle(USAGE),
        Hold.release,
    ],
    ids=["id", "max_output_tokens", "settle", "release"],
)
def test_hold_raises_before_entry_and_after_refusal(budget, use_hold):
    hold = budget.hold(MODEL, input_tokens=10**6)
    with pytest.raises(RuntimeError, match="use it in a `with` block"):
        use_hold(hold)
    with pytest.raises(Refused, match="pool_exhausted"), hold:
        pass
    with pytest.raises(RuntimeError, match="use it in a `with` block"):
        use_hold(hold)


def test_select_initial_model_uses_the_agents_provider_or_the_first_ready_model(make_budget):
    budget = make_budget(
        defaults={"model": "grok-4"},
        models={"grok-4": {"pool": "Daily", "provider": "xai"}, MODEL: {"pool": "Daily"}},
    )
    assert [budget.select_initial_model([program]) for program in ("/bin/codex", "python")] == [MODEL, MODEL]
    with pytest.raises(Refused, match="key_missing"):
        budget.select_initial_model(["grok"])
