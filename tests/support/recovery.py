"""Assertions for the recovery tests, which cause an error code, take its next step and then succeed."""

import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from codexbudget import BudgetError, explain
from gateway_requests import get_refusal_code
from policies import build_policy_text
from processes import run_codex_api


def assert_refused(response, code):
    """Assert that the gateway refused a request with `code`."""
    assert get_refusal_code(response) == code, f"{response.status_code} {response.text}"


def assert_succeeded(response):
    """Assert that the gateway returned a successful `response` that carries no refusal."""
    assert response.is_success and not get_refusal_code(response), f"{response.status_code} {response.text}"


def assert_process_failed(completed_process, code):
    """Assert that `completed_process` failed and that `code` is the last error code on its stderr."""
    stderr = completed_process.stderr
    assert completed_process.returncode != 0 and re.findall(r"\[(\w+)\]", stderr)[-1:] == [code], stderr


def assert_command_fails(code, *arguments, **options):
    """Assert that `codex-api` with `arguments` fails with `code`."""
    assert_process_failed(run_codex_api(*arguments, status=None, **options), code)


@contextmanager
def assert_raises_code(code):
    """Assert that the block raises a `BudgetError` with `code`."""
    with pytest.raises(BudgetError) as raised:
        yield
    assert raised.value.code is code, raised.value


def run_next_step(code, command, *arguments, **options):
    """Assert that the next step for `code` names `command`, then run it with further `arguments`."""
    assert f"codex-api {command}" in explain(code).next_step, explain(code).next_step
    return run_codex_api(*command.split(), *arguments, **options)


def apply_policy(code, provider, **policy_options):
    """Run `policy apply`, as the next step for `code`, with a policy built from `policy_options`."""
    path = Path.home() / "new.toml"
    path.write_text(build_policy_text(provider.base_url, **policy_options))
    run_next_step(code, "policy apply", path, "--yes")
