"""Scenarios that run the real agent CLIs for the dashboard's browser tests."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

from playwright.sync_api import expect

from agent_clis import CCXRAY, assert_equal
from agent_setup import (
    classify_claude_request,
    classify_codex_request,
    classify_grok_request,
    set_up_claude,
    set_up_codex,
    set_up_grok,
)
from browsers import launch_chromium, track_page_events, wait_until_loaded
from ccxray_core.history import History
from ccxray_core.testing import Step, call, run_shell, say, think

CANARY = (
    '<img src="/canary" onerror="alert(1)"><script>alert(2)</script></pre> '
    "[link](http://127.0.0.1:1/canary) ![image](/canary) \x1b[31mred \u202edesrever"
)
CLAUDE_TITLE, CODEX_TITLE, GROK_TITLE, IMPORTED_TITLE = (
    "Canary <b>title</b>",
    "Tidy the parser",
    "Grok's errand",
    "Run without ccxray",
)


def record_agent_sessions(machine):
    """Record one session of each agent that contains `CANARY`, and one unproxied Claude session."""
    permission_arguments = set_up_claude(machine)
    machine.environment["ENABLE_TOOL_SEARCH"] = "false"
    machine.run("claude", "-p", IMPORTED_TITLE)
    (machine.project / "canary.txt").write_text(CANARY)
    quota_headers = {
        "anthropic-ratelimit-unified-5h-utilization": "0.42",
        "anthropic-ratelimit-unified-5h-reset": "4000000000",
    }
    subagent_arguments = {"description": "child", "prompt": "Child task", "subagent_type": "general-purpose"}
    machine.play(
        classify_claude_request,
        main=[
            Step(
                [think(CANARY), say(CANARY), call("Bash", {"command": "cat canary.txt"})],
                headers=quota_headers,
            ),
            [call("mcp__demo__echo", {"text": CANARY})],
            [call("Agent", subagent_arguments)],
            [call("Bash", {"command": "ls missing"})],
            [say("The **marmalade** is ready.")],
        ],
        child=[[call("Bash", {"command": "echo child"})]],
    )
    machine.launch("claude", "-p", CLAUDE_TITLE, "--append-system-prompt", CANARY, *permission_arguments)
    machine.launch(
        "claude", "-p", "Once more", "--continue", "--model", "claude-sonnet-4-5", *permission_arguments
    )

    set_up_codex(machine)
    machine.play(classify_codex_request, main=[[think("Hm."), run_shell("echo quince")], [say(CANARY)]])
    machine.launch("codex", "exec", CODEX_TITLE)

    set_up_grok(machine)
    shell = call("run_terminal_command", {"command": "echo damson", "description": "A command"})
    title = call("session_title", {"session_title": GROK_TITLE})
    machine.play(classify_grok_request, writes_cache=False, main=[[shell], [say(CANARY)]], title=[[title]])
    machine.launch("grok", "-p", "Do the demo", "--always-approve")


def intercept_agent_requests(machine):
    """Edit a held request of each agent in the browser, then reject one."""
    permission_arguments = set_up_claude(machine)
    set_up_codex(machine)
    set_up_grok(machine)
    arguments_by_agent = {
        "claude": ["-p", "Say plum", *permission_arguments],
        "codex": ["exec", "Say plum"],
        "grok": ["-p", "Say plum"],
    }
    link = machine.run(CCXRAY, "open", "--no-browser").stdout.strip()
    with launch_chromium() as browser, ThreadPoolExecutor() as executor:
        page = track_page_events(browser.new_page())
        page.goto(f"{link}#/intercept")
        (switch := page.get_by_role("switch", name="Every session")).click()
        expect(switch).to_be_checked()
        for agent, arguments in arguments_by_agent.items():
            machine.provider.received.clear()
            launch_future = executor.submit(machine.launch, agent, *arguments)
            while not launch_future.done():
                edit_and_forward(page)
            launch_future.result()
            sent_bodies = [json.dumps(request.body) for request in machine.provider.generations]
            assert any("Say pear" in body for body in sent_bodies), (agent, sent_bodies)
            assert_equal(
                {request.method for request in machine.provider.generations} == {"WS"}, agent == "codex"
            )

        machine.provider.received.clear()
        rejected_future = executor.submit(machine.launch, "claude", "-p", "Say sloe")
        page.get_by_role("button", name="Reject").click()
        assert "rejected in ccxray" in str(rejected_future.exception(90))
        assert_equal(machine.provider.generations, [])

        with History.open(machine.directory / "live") as history:
            for summary in history.summaries().items:
                if summary.source != "live":
                    continue
                edited_turns = [
                    turn
                    for turn in history.briefs(summary.id).items
                    if turn.is_edited and turn.role == "main"
                ]
                parameters = {
                    "session": summary.id,
                    "turn": edited_turns[0].id,
                    "tab": "request",
                    "form": "text",
                }
                for copy, expected_text in (("sent", "Say pear"), ("original", "Say plum")):
                    page.goto(f"{link.partition('?')[0]}#/sessions?{urlencode(parameters | {'copy': copy})}")
                    with page.expect_download() as download:
                        page.get_by_role("button", name="Download").click()
                    assert expected_text in download.value.path().read_text()
        assert_equal(page.errors, [])


def edit_and_forward(page):
    """Replace the prompt in the selected held request and forward it, if there is one."""
    if not page.get_by_role("button", name="Forward").count():
        return page.wait_for_timeout(50)
    (held_link := page.locator(".held .list [aria-current]")).click()
    href = held_link.get_attribute("href")
    wait_until_loaded(page)
    for field in page.locator(".field textarea").all():
        if "Say plum" in (text := field.input_value()):
            field.fill(text.replace("Say plum", "Say pear"))
    page.get_by_role("button", name="Forward").click()
    return expect(page.locator(f".held a[href='{href}']")).to_have_count(0)
