"""The hub and the gateway when processes die, disks fail and peers stall.

TEST_KILLS sets the number of times that each server is killed at a random time.
"""

import json
import os
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from agent_clis import assert_equal, run_in_namespace
from ccxray_core import History
from ccxray_core.relay._capacity import raise_open_file_limit
from ccxray_core.testing import FakeProvider, Step
from gateway_requests import build_request_body, get_refusal_code
from polling import wait_until
from servers import (
    KINDS,
    install_budget,
    read_balance,
    read_stored_turns,
    read_until_eof,
    run_server,
    start_server,
)

pytestmark = pytest.mark.subprocess

KILL_COUNT = int(os.environ.get("TEST_KILLS", 4))
TURN_TOKENS, HELD_TOKENS = 1_050, 2_000
parametrize_server_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def provider():
    with FakeProvider(input_tokens=1_000) as fake_provider:
        install_budget(fake_provider)
        yield fake_provider


@parametrize_server_kind
def test_random_kills_lose_no_hold_and_duplicate_no_turn(provider, kind):
    rng, completed, stored, start_seconds = random.Random(kind), [], {}, 0.3

    def send_requests(server, session_headers):
        with server.create_client() as client, suppress(httpx.TransportError):
            while True:
                body = build_request_body(input=os.urandom(2_000).hex())
                with client.stream("POST", "/responses", json=body, headers=session_headers) as response:
                    assert response.status_code == 200, response.read()
                    completed.extend(
                        1 for line in response.iter_lines() if line == "event: response.completed"
                    )

    for iteration in range(KILL_COUNT):
        started_at, futures = time.monotonic(), []
        with ThreadPoolExecutor() as executor, start_server(kind, provider) as server:
            if iteration % 4 == 0:
                time.sleep(rng.uniform(0.5, 1) * start_seconds)
            else:
                server.wait_until_ready()
                start_seconds, target_count = (
                    time.monotonic() - started_at,
                    len(completed) + rng.randint(1, 20),
                )
                sessions = ({"originator": "codex_exec", "session-id": f"{iteration}-{n}"} for n in range(4))
                futures = [
                    executor.submit(send_requests, server, session_headers) for session_headers in sessions
                ]
                wait_until(lambda target_count=target_count: len(completed) >= target_count, 60)
                time.sleep(rng.random() / 20)
        assert [future.exception() for future in futures if future.exception()] == []
        provider.received.clear()

        previously_stored, stored = stored, read_stored_turns()
        assert previously_stored.keys() <= stored.keys() <= {line.response_id for line in provider.bill}
        with History.open() as history:
            for response_id in stored.keys() - previously_stored.keys():
                bodies = history.bodies(response_id)
                assert (
                    len(json.loads(bodies.request)["input"]) == 4_000
                    and response_id.encode() in bodies.response
                )
        if kind == "gateway":
            settled, reserved, uncertain = read_balance()
            assert len(completed) * TURN_TOKENS <= settled <= provider.billed_tokens() <= settled + uncertain
            assert reserved == 0
    with run_server(kind, provider) as server:
        assert server.is_healthy()
        server.stop()
    assert len(read_stored_turns()) == len(stored) + 1


@parametrize_server_kind
def test_server_keeps_500_streams_open_with_soft_limit_of_256_descriptors(provider, kind):
    raise_open_file_limit()
    release_responses = threading.Event()
    provider.play(lambda _: Step(until=release_responses))
    with run_server(kind, provider, limits="-S -n 256") as server, ExitStack() as stack:
        connections = [stack.enter_context(server.open()) for _ in range(500)]
        wait_until(lambda: len(provider.bill) == 500, 120)
        release_responses.set()
        assert all(b"response.completed" in read_until_eof(connection) for connection in connections)
        assert server.stop() == ""
    assert len(read_stored_turns()) == 500
    assert kind == "hub" or read_balance() == (500 * TURN_TOKENS, 0, 0)


@parametrize_server_kind
def test_slow_reader_receives_whole_response_without_blocking_others(provider, kind):
    provider.play([Step(events=[{"type": "keepalive", "filler": "x" * 100_000}] * 200)])
    with run_server(kind, provider) as server, server.open() as slow_connection:
        wait_until(lambda: provider.bill)
        assert server.is_healthy()
        response = read_until_eof(slow_connection)
        server.stop()
    assert response.count(b"x") >= 20_000_000 and b"response.completed" in response[-5_000:]
    assert [turn["output_tokens"] for turn in read_stored_turns().values()] == [50, 50]


def test_hold_becomes_uncertain_at_deadline_when_client_never_reads(provider):
    install_budget(provider, defaults={"request_deadline_seconds": 1})
    provider.play([Step(events=[{"type": "keepalive", "filler": "x" * 100_000}] * 200)])
    with run_server("gateway", provider) as server, server.open():
        wait_until(lambda: read_balance() == (0, 0, HELD_TOKENS))


@parametrize_server_kind
def test_stalled_responses_block_neither_other_requests_nor_shutdown(provider, kind):
    provider.play([Step(until=threading.Event())] * 20)
    with run_server(kind, provider) as server, ExitStack() as stack:
        for stream in (True, False) * 10:
            stack.enter_context(server.open(json.dumps(build_request_body(stream=stream)).encode()))
        wait_until(lambda: len(provider.bill) == 20)
        assert server.is_healthy()
        server.stop()
    assert len(read_stored_turns()) == 11
    assert kind == "hub" or read_balance() == (TURN_TOKENS, 0, 20 * HELD_TOKENS)


def run_with_failing_disk(machine, kind, failure):
    def mount_tmpfs(options):
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", mount_point], check=True)

    (mount_point := machine.directory / "disk").mkdir()
    mount_tmpfs("size=16m")
    home_variables = {
        "HOME": machine.home,
        "CODEX_API_HOME": mount_point / "state",
        "CCXRAY_HOME": mount_point / "ccxray",
    }
    os.environ.update(
        {name: str(path) for name, path in home_variables.items()}, DOCKER_HOST=f"unix://{mount_point}/none"
    )
    provider = machine.provider
    provider.input_tokens = 1_000
    # Disable the free-space check, so that the ledger's own write fails on the full disk.
    install_budget(provider, controls={"min_free_disk_mb": 0})
    with run_server(kind, provider) as server:
        assert server.is_healthy()
        server.stop()

    if failure == "read-only":
        mount_tmpfs("remount,ro")
        with start_server(kind, provider) as server:
            output, errors = server.process.communicate(timeout=60)
        assert_equal((server.process.returncode, "Traceback" in errors, len(provider.bill)), (1, False, 1))
        assert "Read-only file system" in output + errors, errors
        mount_tmpfs("remount,rw")
    with run_server(kind, provider) as server:
        assert server.is_healthy()
        if failure == "full":
            with suppress(OSError):
                Path(mount_point, "filler").write_bytes(bytes(17 * 2**20))
            responses = [server.post(input=os.urandom(5_000).hex()) for _ in range(60)]
            assert_equal(
                {get_refusal_code(response) for response in responses} - {None},
                {"state_unavailable"} if kind == "gateway" else set(),
            )
            assert_equal(sum(response.status_code == 200 for response in responses) + 2, len(provider.bill))
            assert kind == "gateway" or len(provider.bill) == 62
            assert kind == "gateway" or "not recorded" in server.process.stderr.readline()
            Path(mount_point, "filler").unlink()
            assert server.is_healthy()
        server.stop()
    assert provider.bill[-1].response_id in read_stored_turns()
    if kind == "gateway":
        assert_equal(read_balance(), (provider.billed_tokens(), 0, 0))


@parametrize_server_kind
@pytest.mark.parametrize("failure", ["full", "read-only"])
@pytest.mark.agent_cli
def test_gateway_refuses_and_hub_relays_on_disk_failure_and_both_recover(tmp_path, kind, failure):
    run_in_namespace(run_with_failing_disk, tmp_path, kind, failure)
