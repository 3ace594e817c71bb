"""Browser tests of the dashboard's live updates, reconnection, intercept editor and layout."""

import json
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from playwright.sync_api import expect

import dashboard_demo
from agent_clis import CCXRAY
from browsers import launch_chromium, track_page_events, wait_until_loaded
from ccxray_core import Usage
from ccxray_core.agents import AGENTS
from ccxray_core.hub import Hub
from ccxray_core.observation import Title
from codexbudget import Budget
from codexbudget_frontends.dashboard import Dashboard
from gateway_requests import build_request_body, create_client
from policies import KEY, MODEL, UNREACHABLE_URL, build_policy_text
from turns import SONNET, build_turn, record_turns, write_transcript

# Returns the lowest WCAG 2 contrast ratio between any text and its background, and that text's element.
MIN_CONTRAST_SCRIPT = """() => {
  const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const getLuminance = (colours) => {
    for (const colour of colours) { context.fillStyle = colour; context.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
      .map((part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const getBackgrounds = (node) =>
    node ? [...getBackgrounds(node.parentElement), getComputedStyle(node).backgroundColor] : [];
  const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
  return [...document.querySelectorAll("body *")].filter(hasText).map((node) => {
    const backgrounds = getBackgrounds(node);
    const ratio = getLuminance([...backgrounds, getComputedStyle(node).color]) / getLuminance(backgrounds);
    return [Math.max(ratio, 1 / ratio), node.outerHTML.slice(0, 200)];
  }).sort((a, b) => a[0] - b[0])[0];
}"""
OVERFLOW_SCRIPT = """() => [...document.querySelectorAll("html, .page, .columns, .detail-body, .list, .tabs")]
  .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.className)"""


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1024, "height": 768}) as context:
        yield track_page_events(context.new_page())


@pytest.fixture
def hub(provider, page):
    with Hub(
        port=0, environment={"OPENAI_BASE_URL": provider.base_url}, dashboard=Dashboard()
    ) as running_hub:
        yield running_hub
        assert page.errors == []
        page.close()


def send_agent_request(base_url, session, **fields):
    with create_client(base_url, KEY) as client:
        headers = {"originator": "codex_exec", "session-id": session}
        client.post("/responses", json=build_request_body(**fields), headers=headers).raise_for_status()


def test_empty_history_shows_instructions_then_updates_without_reload(hub, page, home):
    page.goto(hub.dashboard)
    expect(page.get_by_text("ccxray claude")).to_be_visible()
    send_agent_request(hub.base_urls["codex"], "one")
    page.locator(".session-list a", has_text="Codex").click()
    expect(page.locator(".turns li")).to_have_count(1)
    send_agent_request(hub.base_urls["codex"], "one")
    expect(page.locator(".turns li")).to_have_count(2)
    expect(page.locator(".detail")).to_contain_text("in 2 turns")

    write_transcript(home, prompt="From a transcript")
    page.reload()
    expect(page.locator(".sessions")).to_contain_text("From a transcript")


def test_page_has_command_filter_option_and_colour_for_each_agent(hub, page, history):
    """The page cannot import `AGENTS`, so it repeats the names."""
    page.goto(hub.dashboard)
    expect(page.locator(".onboarding code")).to_have_text([f"ccxray {agent}" for agent in AGENTS])
    agents = [*AGENTS, "unsupported"]
    record_turns(history, *(build_turn(agent, session_id=agent, agent=agent) for agent in agents))
    page.get_by_role("link", name="Sessions").click()
    options = page.get_by_label("Agent", exact=True).locator("option")
    expect(options).to_have_text(["All agents", *map(str.capitalize, AGENTS)])
    colours = {
        page.locator(f".sessions [data-agent={agent}]").evaluate(
            "label => getComputedStyle(label).getPropertyValue('--agent-color')"
        )
        for agent in agents
    }
    assert len(colours) == len(agents)


def test_budget_card_shows_hold_until_it_is_settled(hub, page, home):
    budget = Budget.create(home / "state", build_policy_text())
    page.goto(hub.dashboard)
    card = page.get_by_role("region", name="Budget")
    with budget.hold(MODEL, input_tokens=2_000) as hold:
        expect(card).to_contain_text("Held 3K")
        hold.settle(Usage(input_tokens=2_000, output_tokens=500))
    budget.close()
    for expected_text in ("7.5K left", "Used 2.5K", "an hour"):
        expect(card).to_contain_text(expected_text)


def test_long_lists_are_virtualized_and_paginated(hub, page, history):
    session_ids = [f"s{number:02}" for number in range(70)]
    titles = [Title(session_id=session_id, text=f"Task {session_id}") for session_id in session_ids]
    record_turns(
        history,
        *(
            build_turn(session_id, index, session_id=session_id)
            for index, session_id in enumerate(session_ids)
        ),
        titles=titles,
    )
    record_turns(history, *(build_turn(f"r{index}", 100 + index, session_id="s69") for index in range(2_100)))
    page.goto(f"{hub.dashboard}#/sessions?session=s69")
    expect(page.locator(".turns [aria-posinset='2101']")).to_be_in_viewport()
    assert page.locator(".turns li").count() < 50
    for loaded_count in (60, 70):
        page.locator(".sessions .list").evaluate("list => list.scrollTop = list.scrollHeight")
        expect(page.locator(".sessions li").last).to_have_attribute("aria-setsize", str(loaded_count))
    page.keyboard.press("G")
    expect(page.get_by_role("heading", level=1)).to_have_text("Task s00")


def test_missing_or_malformed_selection_still_renders_page(hub, page, history):
    record_turns(history, build_turn(session_id=None, cwd=None))
    for fragment, expected_text in {
        "sessions?session=gone": "There is no such session",
        "sessions?turn=gone": "There is no such turn",
        "sessions?session=&project=&pane=tokens": "have no session id",
        "sessions?turn=r1&tab=constructor&only=toString": "Turn 1",
        "constructor?%zz": "Cost by day",
    }.items():
        page.goto(f"{hub.dashboard}#/{fragment}")
        expect(page.locator("main")).to_contain_text(expected_text)
        wait_until_loaded(page)


def test_redirect_page_logs_in_and_cross_site_link_opens_session(hub, page, history, tmp_path):
    record_turns(history, build_turn(), titles=[Title(session_id="s1", text="Mend the roof")])
    page.goto(hub.write_redirect_page().as_uri())
    expect(page.locator(".session-list")).to_contain_text("Mend the roof")
    page.reload()
    wait_until_loaded(page)

    link = f"{hub.dashboard.partition('?')[0]}#/sessions?session=s1"
    (external_page := tmp_path / "elsewhere.html").write_text(f'<a href="{link}">Look</a>')
    page.goto(external_page.as_uri())
    page.get_by_role("link").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Mend the roof")
    assert all("401" in error for error in page.errors)
    page.errors.clear()


@contextmanager
def serve_hub(port, provider):
    environment = {name: os.environ[name] for name in ("HOME", "CCXRAY_HOME", "CODEX_API_HOME")}
    environment |= {
        "OPENAI_BASE_URL": provider.base_url,
        "ANTHROPIC_BASE_URL": UNREACHABLE_URL,
        "XAI_BASE_URL": UNREACHABLE_URL,
    }
    argv = [CCXRAY, "serve", "--port", str(port), "--json"]
    with subprocess.Popen(argv, env=environment, stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())
        finally:
            process.kill()


def test_page_reconnects_after_hub_is_killed_and_restarted(page, provider):
    with serve_hub(0, provider) as first_hub:
        send_agent_request(first_hub["base_urls"]["codex"], "one")
        page.goto(f"{first_hub['dashboard']}#/sessions?session=one")
        expect(page.locator(".turns li")).to_have_count(1)
        page.evaluate("window.notReloaded = true")
    expect(page.get_by_role("alert")).to_contain_text("The hub is not responding")

    with serve_hub(int(page.evaluate("location.port")), provider) as second_hub:
        send_agent_request(second_hub["base_urls"]["codex"], "one")
        expect(page.locator(".turns li")).to_have_count(2)
        expect(page.get_by_role("alert")).to_have_count(0)
        assert page.evaluate("window.notReloaded")
        page.get_by_role("link", name="Intercept").click()
        expect(page.get_by_text("Nothing is armed")).to_be_visible()
    # The browser itself logs each attempt to reach a closed port.
    assert [error for error in page.errors if "net::ERR_" not in error] == []


def test_key_is_not_sent_to_another_server_on_former_hub_port(page):
    received_requests = []

    class RecordingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            received_requests.append(f"{self.path} {self.headers}")
            self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n"not a proof"')

    with Hub(port=0, environment={}, dashboard=Dashboard()) as hub:
        page.goto(hub.dashboard)
        wait_until_loaded(page)
    expect(page.get_by_role("alert").first).to_contain_text("The hub is not responding")
    with HTTPServer(("127.0.0.1", int(page.evaluate("location.port"))), RecordingHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            expect(page.get_by_role("alert").first).to_contain_text("logged out")
        finally:
            server.shutdown()
    assert received_requests and page.evaluate("localStorage['ccxray-key']") not in "".join(received_requests)


def test_changed_system_prompt_shows_diff_and_cache_miss(hub, page, history):
    dashboard_demo.populate_history(history, days=0)
    cache_miss_turn = next(
        turn for turn in history.briefs(history.live()[0].summary.id).items if turn.broke_cache
    )
    page.goto(f"{hub.dashboard}#/sessions?turn={cache_miss_turn.id}&tab=change")
    expect(page.locator(".detail .callout")).to_contain_text("after the system prompt or tools changed")
    expect(page.locator(".diff .added")).to_have_text(["Keep answers short."])
    page.get_by_role("link", name="System", exact=True).click()
    expect(page.locator(".versions button", has_text="this turn")).to_contain_text("Version 3")
    page.get_by_role("button", name="Diff").click()
    expect(page.get_by_role("region", name="Version 3")).to_contain_text("Against version 1")
    expect(page.locator(".diff .added")).to_have_text(["Keep answers short."])


def test_editor_rejects_invalid_json_and_preserves_large_integers(hub, page, provider):
    hub.intercepts.arm("*")
    page.goto(f"{hub.dashboard}#/intercept")
    with ThreadPoolExecutor() as executor:
        request_future = executor.submit(send_agent_request, hub.base_urls["codex"], "one", seed=2**63 - 1)
        page.get_by_role("link", name="JSON").click()
        page.get_by_label("Request body").fill("{")
        page.get_by_role("button", name="Forward the edit").click()
        expect(page.locator(".toast")).to_contain_text("The edit was not sent")
        assert ["400" in page.errors.pop(), provider.generations] == [True, []]
        page.get_by_role("button", name="Undo").click()
        page.get_by_role("link", name="Texts").click()
        page.locator(".field textarea").fill("Goodbye")
        page.get_by_role("button", name="Forward the edit").click()
        request_future.result()
    assert [request.body for request in provider.generations] == [
        build_request_body(input="Goodbye", seed=2**63 - 1)
    ]


def test_editor_preserves_line_endings_and_reports_request_no_longer_held(hub, page, provider):
    hub.intercepts.arm("*")
    page.goto(f"{hub.dashboard}#/intercept")
    with ThreadPoolExecutor() as executor:
        request_future = executor.submit(send_agent_request, hub.base_urls["codex"], "one", input="a\r\nb")
        page.locator(".field textarea").press("Control+End")
        page.keyboard.type("c\nd")
        page.get_by_role("button", name="Forward the edit").click()
        request_future.result()
        expect(page.locator(".toast")).to_have_text("Forwarded with your edit.")
        expect(page.locator(".field")).to_have_count(0)

        executor.submit(send_agent_request, hub.base_urls["codex"], "one")
        page.locator(".field textarea").fill("Half an ed")
        hub.intercepts.reject(hub.intercepts.held()[0].id)
        expect(page.locator(".toast")).to_contain_text("no longer held")
    assert [request.body["input"] for request in provider.generations] == ["a\r\nbc\r\nd"]


def test_unreported_tokens_are_not_shown_as_zero(hub, page, history):
    record_turns(history, build_turn(usage=None, started_at=time.time()))
    page.goto(hub.dashboard)
    expect(page.locator(".period-stats .stat").last).to_contain_text("1 turn · — tokens")
    expect(page.get_by_role("row", name=SONNET).get_by_role("cell")).to_have_text([SONNET, "1", *"———"])
    page.locator(".session-list a").click()
    expect(page.locator(".detail .stat", has_text="Tokens").first).to_contain_text("—Not reported, in 1 turn")
    record_turns(history, build_turn("b", started_at=time.time()))
    expect(page.locator(".detail .stat", has_text="Tokens").first).to_contain_text("110+")


def test_each_view_fits_1024_pixels_and_meets_contrast_in_both_themes(hub, page, history, home):
    dashboard_demo.populate_history(history, days=2)
    dashboard_demo.populate_budget(home / "state")
    most_urgent = history.live()[0]
    summary, attention = most_urgent.summary, most_urgent.attention
    session = f"sessions?session={summary.id}"
    cache_miss_turn = next(brief for brief in history.briefs(summary.id).items if brief.broke_cache)
    views = [
        "overview",
        "sessions",
        "tokens",
        "intercept",
        "search?q=orders",
        f"{session}&turn={attention.turn_id}",
    ]
    views += [f"{session}&pane={pane}" for pane in ("summary", "tokens", "lanes")]
    views += [
        f"{session}&turn={cache_miss_turn.id}&tab={tab}" for tab in ("usage", "change", "system", "request")
    ]
    page.goto(hub.dashboard)
    for view in views:
        page.evaluate("view => location.hash = view", f"/{view}")
        page.evaluate("() => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))")
        wait_until_loaded(page)
        assert page.evaluate(OVERFLOW_SCRIPT) == [], view
        for theme in ("dark", "light"):
            page.keyboard.press("t")
            expect(page.locator("html")).to_have_attribute("data-theme", theme)
            ratio, element = page.evaluate(MIN_CONTRAST_SCRIPT)
            assert ratio >= 4.5, (view, theme, element)
