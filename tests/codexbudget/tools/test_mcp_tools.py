"""The reviewed tools: fetch and search, and a run in which Codex calls every tool."""

import json
import socket
from datetime import UTC, datetime, timedelta
from functools import partial

import anyio
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from ccxray_core.testing import Step, run_script, run_shell
from codexbudget import BudgetError, Installation, Sandbox, tools
from codexbudget.certificates import encode_private_key, generate_private_key, load_server_context
from policies import get_image_settings
from processes import run_codex_api
from tool_fixtures import RESULTS, SKILL_TEXT


def test_codex_calls_each_tool_and_reads_only_approved_skills(
    make_budget, backend, project, home, provider, web_server
):
    settings = {"fetch_hosts": ["docs.test"], "search_provider": "tavily", "search_base_url": web_server.url}
    budget = make_budget(daily_tokens=2_000_000, sandbox=get_image_settings(), tools=settings)
    installation = budget.installation
    installation.keys.set("tavily", "tvly-search-key")
    installation.get_search_quota().record_evidence(evidence="the dashboard", calls=5)
    (project / ".env").write_text("TOKEN=needle-canary-77")
    (project / "code.py").write_text("a needle here\n")
    (unreviewed_directory := project / ".agents/skills/stray").mkdir(parents=True)
    (unreviewed_directory / "SKILL.md").write_text("---\nname: stray\ndescription: Never reviewed\n---\n")
    (home / "tidy").mkdir()
    (home / "tidy/SKILL.md").write_text(SKILL_TEXT)
    installation.skills.approve("tidy", installation.skills.stage(home / "tidy").digest)
    page = {"url": "https://docs.test/page"}
    calls = [("files_search", {"query": "needle"}), ("fetch", page), ("search", {"query": "cats"})]
    calls += [("extract", page), ("search", {"query": "needle-canary-77"}), ("status", {})]
    steps = [
        Step([run_script(f"text(await tools.mcp__reviewed__{tool}({json.dumps(arguments)}));")])
        for tool, arguments in calls
    ]
    provider.play(
        [*steps, Step([run_shell("cd /opt/codexbudget/skills/tidy; cat SKILL.md; touch SKILL.md")])]
    )
    with Sandbox(
        project, budget=budget, backend=backend, resolver=web_server.loopback_allowed_resolver
    ) as sandbox:
        result = sandbox.run(
            ["codex", "exec", "--strict-config", "Go"], capture_output=True, text=True, timeout=120
        )
    assert result.returncode == 0, result.stderr
    request_text = json.dumps(provider.generations[-1].body)
    expected_parts = (
        "code.py:1:a needle here",
        "# Title",
        "Untrusted",
        "secret_in_request",
        "search_calls_left",
    )
    assert [
        part
        for part in (*expected_parts, "things neat", "Sweep first", "Read-only")
        if part not in request_text
    ] == []
    assert [
        part for part in ("canary-77", "hidden()", "tvly-search", "Never reviewed") if part in request_text
    ] == []
    assert (request_text.count("A result"), installation.get_search_quota().get_remaining_calls()) == (2, 3)
    assert "canary" not in str(web_server.received)


@pytest.mark.parametrize(
    ("path", "expected_message"), [("away", "other.test is not approved"), ("huge", "is larger than")]
)
def test_fetch_page_refuses_unapproved_redirect_and_oversized_page(web_server, path, expected_message):
    with pytest.raises(BudgetError, match=expected_message):
        anyio.run(
            tools.fetch_page, f"https://docs.test/{path}", ["docs.test"], web_server.loopback_allowed_resolver
        )
    assert len(web_server.received) == 1


def test_fetch_page_refuses_non_public_address(web_server):
    with pytest.raises(BudgetError, match="not public"):
        anyio.run(tools.fetch_page, "https://docs.test/page", ["docs.test"], web_server.public_only_resolver)
    assert web_server.received == []
    assert not any(
        map(tools.is_public_address, ["10.0.0.1", "100.64.0.1", "::ffff:10.0.0.1", "64:ff9b::a00:1"])
    )


@pytest.mark.parametrize("name", ["tavily", "exa", "brave"])
def test_search_requires_evidence_and_stops_at_quota(make_budget, web_server, name):
    installation = make_budget(tools={"search_provider": name}).installation
    installation.keys.set(name, "the-key")
    search = partial(
        anyio.run, partial(tools.search_web, installation.get_search_quota(), "cats", origin=web_server.url)
    )
    with pytest.raises(BudgetError, match="search_unverified"):
        search()
    assert web_server.received == []
    installation.get_search_quota().record_evidence(evidence="the dashboard", calls=1)
    assert ("A result" in search(), "the-key" in web_server.received[-1]) == (True, True)
    with pytest.raises(BudgetError, match="search_exhausted"):
        search()


@pytest.mark.subprocess
def test_unknown_search_cost_blocks_search_until_resolved(make_budget, web_server):
    make_budget(tools={"search_provider": "exa"})
    run_codex_api("credentials", "set", "exa", input="the-key")
    run_codex_api("tools", "verify", "--evidence", "the dashboard", "--calls", 10)
    web_server.response_body, installation = {"results": RESULTS}, Installation()
    with pytest.raises(BudgetError, match="search_uncertain"):
        anyio.run(partial(tools.search_web, installation.get_search_quota(), "cats", origin=web_server.url))
    installation.close()
    assert "search_uncertain" in run_codex_api("tools", "status").stdout
    run_codex_api("tools", "resolve")
    assert "9 calls left" in run_codex_api("tools", "status").stdout


def test_search_that_was_never_sent_does_not_block_later_searches(make_budget, web_server):
    installation = make_budget(tools={"search_provider": "exa"}).installation
    installation.keys.set("exa", "the-key")
    (quota := installation.get_search_quota()).record_evidence(evidence="the dashboard", calls=5)
    with socket.socket() as closed_socket, pytest.raises(BudgetError, match="did not respond"):
        closed_socket.bind(("127.0.0.1", 0))
        origin = f"https://localhost:{closed_socket.getsockname()[1]}"
        anyio.run(partial(tools.search_web, quota, "cats", origin=origin))
    assert "A result" in anyio.run(partial(tools.search_web, quota, "cats", origin=web_server.url))


def test_search_trusts_authority_whose_basic_constraints_are_not_critical(make_budget, web_server, home):
    ca_key, server_key, now = generate_private_key(), generate_private_key(), datetime.now(UTC)

    def issue_certificate(name, key, extension):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={text}") for text in ("Company CA", name))
        validity = now - timedelta(days=1), now + timedelta(days=1)
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), *validity
        )
        certificate = builder.add_extension(extension, critical=False).sign(ca_key, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM).decode()

    (home / "ca.pem").write_text(issue_certificate("Company CA", ca_key, x509.BasicConstraints(True, None)))
    chain = issue_certificate(
        "localhost", server_key, x509.SubjectAlternativeName([x509.DNSName("localhost")])
    )
    web_server.ssl_context = load_server_context(chain + encode_private_key(server_key))
    installation = make_budget(tools={"search_provider": "exa"}).installation
    installation.keys.set("exa", "the-key")
    (quota := installation.get_search_quota()).record_evidence(evidence="the dashboard", calls=1)
    assert "A result" in anyio.run(partial(tools.search_web, quota, "cats", origin=web_server.url))
