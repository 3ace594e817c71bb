"""Benchmarks the relay and the gateway against mitmproxy, interleaved, on one fake provider. Linux only."""

import argparse
import json
import os
import re
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import traffic
from codexbudget import Budget
from codexbudget.policy import template

ROUNDS = 4
DEFAULT_MITMDUMP = Path(__file__).parents[2] / ".venv-peers/bin/mitmdump"


class Workload(NamedTuple):
    name: str
    request_bytes: int
    requests: int
    """The request count of each client in each round."""
    deltas: int = 500
    gap_ms: int = 0
    clients: int = 1
    is_websocket: bool = False


WORKLOADS = [
    Workload("4 KB, 20 events", 4_000, 20, deltas=20),
    Workload("400 KB, 500 events", 400_000, 20),
    Workload("400 KB, events 1 ms apart", 400_000, 1, gap_ms=1),
    Workload("4 MB, 500 events", 4_000_000, 5),
    Workload("WebSocket, 4 KB, 500 events", 4_000, 10, is_websocket=True),
    Workload("WebSocket, events 1 ms apart", 4_000, 1, gap_ms=1, is_websocket=True),
    Workload("400 KB, 32 clients", 400_000, 6, clients=32),
]


class Target(NamedTuple):
    url: str
    token: str = "none"
    pid: int | None = None


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def connect(url):
    for _ in range(300):
        try:
            connection = socket.create_connection(("127.0.0.1", urlsplit(url).port), 120)
        except ConnectionRefusedError:
            time.sleep(0.1)
        else:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection
    raise TimeoutError(url)


def start_targets(stack, mitmdump, workload):
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def start(*command):
        env = {
            "HOME": str(scratch),
            "CODEX_API_HOME": str(scratch / "state"),
            "OPENAI_BASE_URL": f"{origin}/v1",
        }
        process = stack.enter_context(
            subprocess.Popen(list(map(str, command)), env=env, stdout=subprocess.PIPE)
        )
        stack.callback(process.kill)
        return process

    def start_server(command, *flags):
        process = start(sys.executable, "-m", f"codexbudget_frontends.{command}", "serve", "--json", *flags)
        server_info = json.loads(process.stdout.readline())
        url = server_info.get("url") or server_info["base_urls"]["codex"].removesuffix("/v1")
        return Target(url, server_info.get("token", "none"), process.pid)

    port, peer_port = find_free_port(), find_free_port()
    origin = f"http://127.0.0.1:{port}"
    start(sys.executable, traffic.__file__, port, workload.deltas, workload.gap_ms)
    policy = (
        template(billing="metered", daily_tokens=10**12) + f'[providers.openai]\nbase_url = "{origin}/v1"'
    )
    Budget.create(scratch / "state", policy).installation.keys.set("openai", "dummy")
    peer = start(
        *(mitmdump, "-q", "--mode", f"reverse:{origin}", "--listen-host", "127.0.0.1", "-p", peer_port),
        *("-w", scratch / "flows", "--set", "stream_large_bodies=1", "--set", "store_streamed_bodies=true"),
    )
    connect(origin).close()
    # Only the first launch that uses a model loads the price catalog, so an unmeasured one does that.
    warm_up_server = start_server("codex_api")
    with closing(Client(warm_up_server, Workload("", 0, 1, workload.deltas), -1)) as client:
        client.send_turn()
    wait_until_idle(warm_up_server.pid)
    os.kill(warm_up_server.pid, signal.SIGTERM)
    targets = {
        "direct": Target(origin),
        "mitmproxy": Target(f"http://127.0.0.1:{peer_port}", pid=peer.pid),
        "ccxray": start_server("ccxray", "--port", "0", "--no-browser"),
    }
    # The gateway sends a client that asks for WebSocket back to HTTP.
    return targets if workload.is_websocket else targets | {"codex-api": start_server("codex_api")}


class Client:
    """One Codex session on one connection."""

    def __init__(self, target, workload, seed):
        self.connection, self.workload, self.responses = connect(target.url), workload, []
        self.bodies = traffic.generate_requests(
            workload.request_bytes, seed, **({"type": "response.create"} if workload.is_websocket else {})
        )
        url = urlsplit(target.url)
        self.path = f"{url.path}/v1/responses"
        self.headers = (
            f"host: {url.netloc}\r\nauthorization: Bearer {target.token}\r\noriginator: codex_exec\r\n"
            f"session-id: session-{seed}\r\nthread-id: session-{seed}\r\nuser-agent: codex_exec/1.0\r\n"
            "accept: text/event-stream\r\ncontent-type: application/json\r\n"
        )
        if workload.is_websocket:
            upgrade = "connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\n"
            head = (
                f"GET {self.path} HTTP/1.1\r\n{self.headers}{upgrade}sec-websocket-key: {'A' * 22}==\r\n\r\n"
            )
            assert self.send(head.encode(), b"\r\n\r\n")[0].startswith(b"HTTP/1.1 101")

    def close(self):
        """Close the connection and check the responses, outside the measured time."""
        self.connection.close()
        for response in self.responses:
            events = re.sub(rb"\r\n[0-9a-fA-F]+\r\n", b"", response)
            assert events.count(b'"response.output_text.delta"') == self.workload.deltas
            assert b'"response.completed"' in events

    def send(self, request, terminator):
        """Return the response, and the milliseconds to its first event and to its end."""
        response, first_event_at, start = bytearray(), None, time.perf_counter()
        self.connection.sendall(request)
        while not response.endswith(terminator):
            response += (data := self.connection.recv(1 << 18))
            assert data and not response.startswith((b"HTTP/1.1 4", b"HTTP/1.1 5")), response[:500]
            first_event_at = first_event_at or (b"response.created" in response and time.perf_counter())
        return response, (first_event_at - start) * 1000, (time.perf_counter() - start) * 1000

    def post(self, path, terminator):
        body = next(self.bodies)
        head = f"POST {path} HTTP/1.1\r\n{self.headers}content-length: {len(body)}\r\n\r\n"
        return self.send(head.encode() + body, terminator)

    def measure_count_ms(self):
        return self.post(f"{self.path}/input_tokens", b"}")[2]

    def send_turn(self):
        if self.workload.is_websocket:
            response, *times = self.send(traffic.encode_frame(next(self.bodies), masked=True), b"}}}")
        else:
            response, *times = self.post(self.path, b"\r\n0\r\n\r\n")
        self.responses.append(response)
        return times


def read_cpu_ms(pid):
    return (
        sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e6
    )


def read_rss_mb(pid):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def wait_until_idle(pid):
    """Wait for recording to finish, so that its CPU time is counted and the next round is unaffected."""
    for _ in range(600 if pid else 0):
        before = read_cpu_ms(pid)
        time.sleep(0.1)
        if read_cpu_ms(pid) - before < 2:
            return


def run_round(target, workload, round_index, samples):
    def run_client(client):
        for _ in range(workload.requests):
            first_event_ms, total_ms = client.send_turn()
            samples["first"].append(first_event_ms)
            samples["total"].append(total_ms)
            time.sleep(0.01 if workload.clients == 1 else 0)

    with ExitStack() as stack, ThreadPoolExecutor(workload.clients) as threads:
        seeds = range(round_index * 100, round_index * 100 + workload.clients)
        clients = [stack.enter_context(closing(Client(target, workload, seed))) for seed in seeds]
        list(threads.map(Client.send_turn, clients))
        wait_until_idle(target.pid)
        requests, cpu, start = (
            workload.requests * workload.clients,
            read_cpu_ms(target.pid),
            time.perf_counter(),
        )
        list(threads.map(run_client, clients))
        samples["rate"].append(requests / (time.perf_counter() - start))
        if not (target.pid or workload.is_websocket):
            samples["count"] += [clients[0].measure_count_ms() for _ in range(5)]
    wait_until_idle(target.pid)
    if target.pid:
        samples["cpu"].append((read_cpu_ms(target.pid) - cpu) / requests)
        samples["rss"].append(read_rss_mb(target.pid))


def compare_targets(mitmdump, workload, rounds):
    samples = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        targets = start_targets(stack, mitmdump, workload)
        for round_index in range(rounds):
            for target_name, target in targets.items():
                run_round(target, workload, round_index, samples[target_name])
    medians = {
        name: {key: statistics.median(v) for key, v in target_values.items()}
        for name, target_values in samples.items()
    }
    direct = medians.pop("direct")
    for target_name, target_values in medians.items():
        for key in ("first", "total"):
            target_values[key] -= direct[key] + (direct["count"] if target_name == "codex-api" else 0)
    omitted_columns = ("rate",) if workload.clients == 1 else ("first", "total")
    if workload.gap_ms:
        # Half a second of sleeps varies by more than any relay adds.
        omitted_columns += ("total",)
    if workload.clients > 1:
        print(f"| {workload.name} | direct | | | | {direct['rate']:.0f} | |")
    for target_name, target_values in medians.items():
        cells = [
            ""
            if key in omitted_columns
            else format_cell(target_values[key], digits, medians["mitmproxy"][key], target_name)
            for key, digits in {"first": 1, "total": 1, "cpu": 1, "rate": 0, "rss": 0}.items()
        ]
        print("|", " | ".join([workload.name, target_name, *cells]), "|", flush=True)


def format_cell(value, digits, peer_value, target_name):
    return f"{value:.{digits}f}" + (
        f" ({value / peer_value:.2f}x)" if target_name != "mitmproxy" and min(value, peer_value) > 0 else ""
    )


def run_soak_test(mitmdump, turns):
    """Print the memory use after each fifth of `turns`, with a new session every 200 turns."""
    workload = Workload("", 100_000, 0, deltas=20)
    with ExitStack() as stack:
        targets = start_targets(stack, mitmdump, workload)
        for target_name in ("ccxray", "codex-api"):
            target, sizes = targets[target_name], []
            for session in range(1, turns // 200 + 1):
                with closing(Client(target, workload, session)) as client:
                    for _ in range(200):
                        client.send_turn()
                wait_until_idle(target.pid)
                if session == 1 or session % max(1, turns // 1000) == 0:
                    sizes.append(f"{session * 200:,} turns {read_rss_mb(target.pid):.0f} MB")
            print(f"{target_name}: {', '.join(sizes)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--mitmdump", default=shutil.which("mitmdump") or DEFAULT_MITMDUMP, type=os.path.abspath
    )
    parser.add_argument("--only", default="", help="Run the workloads whose names contain this.")
    parser.add_argument("--rounds", default=ROUNDS, type=int)
    parser.add_argument("--soak", type=int, metavar="TURNS", help="Only watch memory over so many turns.")
    options = parser.parse_args()
    if not os.path.exists(options.mitmdump):
        parser.error("mitmdump was not found. Run `make bench`, or give --mitmdump.")
    if options.soak:
        run_soak_test(options.mitmdump, options.soak)
        return
    print("| Workload | Through | Added first byte, ms | Added total, ms | CPU, ms | Requests/s | RSS, MB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for workload in WORKLOADS:
        if options.only in workload.name:
            compare_targets(options.mitmdump, workload, options.rounds)


if __name__ == "__main__":
    main()
