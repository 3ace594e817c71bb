"""`ccxray serve` and `codex-api serve` as child processes with a common interface."""

import json
import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from ccxray_core import History
from codexbudget import Budget
from gateway_requests import build_request_body, create_client
from policies import KEY, build_policy_text
from processes import build_user_environment

KINDS = ("hub", "gateway")


def install_budget(provider, **options):
    """Install a budget that no test can exhaust, in the state directory that child processes use."""
    text = build_policy_text(provider.base_url, daily_tokens=10**12, **options)
    with closing(Budget.create(os.environ["CODEX_API_HOME"], text)) as budget:
        budget.installation.keys.set("openai", KEY)


class Server:
    """A client of a running hub or gateway process."""

    def __init__(self, process):
        self.process = process

    def wait_until_ready(self):
        address = json.loads(self.process.stdout.readline() or self.process.stderr.read())
        self.base_url = f"{address['url']}/v1" if "url" in address else address["base_urls"]["codex"]
        self.token = address.get("token", KEY)
        return self

    def create_client(self):
        return create_client(self.base_url, self.token)

    def post(self, *, headers=None, content=None, **fields):
        with self.create_client() as client:
            body = json.dumps(build_request_body(**fields)) if content is None else content
            return client.post("/responses", content=body, headers=headers)

    def is_healthy(self):
        return "response.completed" in self.post().text

    def open(self, body=None, *, length=None, headers=""):
        """Send a request on a raw socket, and return the socket with the response unread."""
        body = json.dumps(build_request_body()).encode() if body is None else body
        url = urlsplit(self.base_url)
        connection = socket.create_connection((url.hostname, url.port), 60)
        length_header = "" if "transfer-encoding" in headers else f"content-length: {length or len(body)}\r\n"
        head = f"POST {url.path}/responses HTTP/1.1\r\nhost: {url.netloc}\r\nconnection: close\r\n"
        connection.sendall(
            f"{head}authorization: Bearer {self.token}\r\n{length_header}{headers}\r\n".encode() + body
        )
        return connection

    def stop(self):
        """Terminate the process, check that it printed no traceback, and return its standard error."""
        self.process.terminate()
        stderr = self.process.communicate(timeout=60)[1]
        assert "Traceback" not in stderr, stderr
        return stderr


@contextmanager
def start_server(kind, provider, *, limits=""):
    """Start a server, and kill it on exit if it is still running. `limits` are arguments for `ulimit`."""
    program, flag = ("ccxray", "--no-browser") if kind == "hub" else ("codex-api", "--record")
    command = [str(Path(sys.executable).with_name(program)), "serve", "--port", "0", "--json", flag]
    if limits:
        command = ["/bin/sh", "-c", f'ulimit {limits} && exec "$@"', "sh", *command]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = build_user_environment(
        OPENAI_BASE_URL=provider.base_url, CODEX_API_DEBUG="", CCXRAY_DEBUG=""
    )
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


@contextmanager
def run_server(kind, provider, **options):
    with start_server(kind, provider, **options) as server:
        yield server.wait_until_ready()


def read_until_eof(connection):
    with connection, connection.makefile("rb") as reader:
        return reader.read()


def read_balance():
    """Check the ledger's integrity, and return its settled, reserved and uncertain tokens."""
    with closing(Budget.open()) as budget:
        budget.installation.check_ledger()
        pool_usage = budget.usage().pools[0]
        return pool_usage.settled, pool_usage.reserved, pool_usage.uncertain


def read_stored_turns():
    """Check the history's integrity and that its totals match its turns, and return them by response id."""
    with History.open() as history, history.snapshot():
        turns, totals = list(history.turns()), history.totals()
    with closing(sqlite3.connect(Path(os.environ["CCXRAY_HOME"], "history.sqlite3"))) as database:
        assert database.execute("PRAGMA quick_check").fetchall() == [("ok",)]
    turns_with_id = [turn for turn in turns if turn["response_id"]]
    assert len({turn["response_id"] for turn in turns_with_id}) == len(turns_with_id)
    assert (totals.turns, totals.output_tokens) == (
        len(turns),
        sum(turn["output_tokens"] or 0 for turn in turns),
    )
    return {turn["response_id"]: turn for turn in turns_with_id}
