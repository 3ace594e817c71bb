"""Browser tests of the dashboard, on traffic and transcripts from the real Claude Code, Codex and Grok."""

import re
import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from agent_clis import run_in_namespace
from browsers import find_chromium, launch_chromium, track_page_events, wait_until_loaded
from ccxray_core.hub import Hub
from codexbudget_frontends.dashboard import Dashboard
from dashboard_scenarios import (
    CANARY,
    CLAUDE_TITLE,
    CODEX_TITLE,
    GROK_TITLE,
    IMPORTED_TITLE,
    intercept_agent_requests,
    record_agent_sessions,
)

pytestmark = [pytest.mark.browser, pytest.mark.agent_cli]

SESSION_TABS = ("Summary", "Tokens", "Lanes", "System prompts")
TURN_TABS = ("Timeline", "Cost and time", "Changes", "System", "Lanes", "Request", "Response")


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def recording(tmp_path_factory, browser):
    run_in_namespace(record_agent_sessions, directory := tmp_path_factory.mktemp("recording"))
    return directory


@pytest.fixture
def page(recording, browser, home):
    """A page that is logged in to a hub on a copy of `recording`, before any transcript is imported."""
    shutil.copytree(recording / "live", home / "ccxray", ignore=shutil.ignore_patterns("hubs"))
    shutil.copytree(recording / "user/.claude/projects", home / ".claude/projects")
    with (
        Hub(port=0, environment={}, dashboard=Dashboard()) as hub,
        browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context,
    ):
        page = track_page_events(context.new_page())
        page.goto(hub.dashboard)
        wait_until_loaded(page)
        yield page
    assert page.errors == []
    origin = hub.dashboard.partition("?")[0]
    assert [url for url in page.request_urls if not url.startswith(origin) or "/canary" in url] == []


def open_session(page, title):
    page.get_by_role("navigation", name="Pages").get_by_role("link", name="Sessions").click()
    page.get_by_role("list", name="Sessions").get_by_text(title).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(title)
    return page.locator(".detail")


def open_turn(page, number):
    page.get_by_role("list", name="Turns").locator(f"[aria-posinset='{number}'] a").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(f"Turn {number} ")


def open_tab(page, name):
    (tab := page.locator(".tabs").get_by_role("link", name=name, exact=True)).click()
    expect(tab).to_have_attribute("aria-current", "true")
    wait_until_loaded(page)


def assert_text_is_escaped(page):
    assert page.locator("main :is(img, script, iframe, a:not([href^='#/']))").count() == 0
    assert not re.search("[\x1b\u202e]", page.locator("main").inner_text())


def test_overview_ranks_sessions_and_matches_library_totals(page, history):
    expect(page.locator(".session-list li")).to_have_count(4)
    first_row, most_urgent = page.locator(".session-list li").first, history.live()[0]
    summary, attention = most_urgent.summary, most_urgent.attention
    for expected_text in (CLAUDE_TITLE, attention.reason, attention.next_step, summary.totals.cost.text):
        expect(first_row).to_contain_text(expected_text)
    expect(page.locator(".period-stats .stat-value").last).to_have_text(history.totals().cost.text)
    expect(page.get_by_role("region", name="Quotas")).to_contain_text("42% used")
    expect(page.get_by_role("region", name="Budget")).to_contain_text("codex-api setup")

    page.get_by_role("button", name="Agent", exact=True).click()
    for agent, totals in history.groups("agent").items():
        expect(page.get_by_role("row", name=agent)).to_contain_text(totals.cost.text)
    assert_text_is_escaped(page)
    first_row.click()
    expect(page.locator(".entry[data-failed=true]")).to_contain_text("No such file")


@pytest.mark.parametrize("title", [CLAUDE_TITLE, CODEX_TITLE, GROK_TITLE, IMPORTED_TITLE])
def test_every_tab_has_content_and_escapes_recorded_text(page, title):
    detail = open_session(page, title)
    for tabs in (SESSION_TABS, TURN_TABS):
        if tabs is TURN_TABS:
            open_turn(page, 1)
        for name in tabs:
            open_tab(page, name)
            expect(detail.locator(".detail-body")).to_contain_text(re.compile(r"(\w+\W+){5}"))
            expect(detail.get_by_role("alert")).to_have_count(0)
            assert_text_is_escaped(page)
    expect(detail).to_contain_text(re.compile("transcript", re.I) if title == IMPORTED_TITLE else "events")


def test_turn_detail_shows_thinking_tool_results_and_raw_request(page, history):
    detail = open_session(page, CLAUDE_TITLE)
    open_turn(page, 1)
    escaped_canary = CANARY.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")
    for selector in ("[data-kind=thinking]", "[data-kind=text]"):
        expect(detail.locator(selector)).to_contain_text(escaped_canary)
    expect(detail.locator("[data-kind=tool_call] .result")).to_contain_text('<img src="/canary"')

    open_tab(page, "Cost and time")
    first_turn = history.briefs(history.session(session=CLAUDE_TITLE).id).items[0]
    expect(detail.get_by_role("row", name="Cache read")).to_contain_text(f"{first_turn.cache_read_tokens:,}")
    expect(detail).to_contain_text("Until the first token")
    open_tab(page, "Lanes")
    expect(detail.locator(".track")).to_have_count(2)
    open_tab(page, "Request")
    with page.expect_download() as download:
        detail.get_by_role("button", name="Download").click()
    assert download.value.path().read_bytes() == history.bodies(first_turn.id).request

    page.keyboard.press("G")
    open_tab(page, "Changes")
    expect(detail.locator(".bullets")).to_contain_text("claude-sonnet-4-5")


@pytest.mark.parametrize(("title", "output"), [(CODEX_TITLE, "quince"), (GROK_TITLE, "damson")])
def test_codex_and_grok_tool_calls_show_results(page, title, output):
    detail = open_session(page, title)
    page.get_by_role("list", name="Turns").get_by_text("Bash").click()
    expect(detail.locator(".result")).to_contain_text(output)


def test_keyboard_navigates_views_and_url_restores_selection(page, history):
    def press_key(key, heading):
        page.keyboard.press(key)
        expect(page.get_by_role("heading", level=1).last).to_contain_text(heading)
        wait_until_loaded(page)

    expect(page.locator(".session-list li")).to_have_count(4)
    press_key("S", "All projects")
    for key, heading in (("l", GROK_TITLE), ("j", CODEX_TITLE), ("ArrowDown", CLAUDE_TITLE)):
        press_key(key, heading)
    page.keyboard.press("c")
    expect(page.locator(".toast")).to_contain_text("Copied")
    assert (
        page.evaluate("navigator.clipboard.readText()")
        == history.session(session=CLAUDE_TITLE).resume_command
    )
    press_key("Enter", "Turn 1 ")
    press_key("m", "demo: echo")
    press_key("a", "Bash")
    expect(page.locator(".detail .metadata")).to_contain_text("subagent")
    press_key("e", "Bash")
    expect(page.locator(".entry[data-failed=true]")).to_be_visible()
    press_key("s", "Bash")
    page.keyboard.press("6")
    expect(page.locator(".turns .star-mark")).to_have_count(1)
    assert [star.kind for star in history.stars()] == ["turn"]

    url, heading = page.url, page.get_by_role("heading", level=1).inner_text()
    assert "token" not in url
    press_key("h", CLAUDE_TITLE)
    press_key("?", "Keys")
    page.goto("about:blank")
    page.goto(url)
    expect(page.get_by_role("heading", level=1)).to_have_text(heading)
    expect(page.locator(".tabs [aria-current]")).to_have_text("Request")


def test_search_results_and_largest_tool_results_link_to_turns(page):
    page.keyboard.press("/")
    page.keyboard.type("marmalade")
    expect(page.locator(".search-results mark")).to_have_text(["marmalade"])
    page.locator(".search-results a").click()
    expect(page.locator(".timeline b")).to_have_text("marmalade")

    page.goto(page.url.partition("#")[0] + "#/search?" + urlencode({"q": "onerror", "agent": "codex"}))
    expect(page.locator(".search-results .title")).to_have_text([CODEX_TITLE])
    assert_text_is_escaped(page)
    page.get_by_role("button", name="Prompts").click()
    expect(page.get_by_text("Nothing matches")).to_be_visible()

    page.get_by_role("link", name="Tokens").click()
    expect(page.get_by_role("region", name="Capability footprint")).to_contain_text("demo")
    assert_text_is_escaped(page)
    page.get_by_role("region", name="Heaviest tool results").get_by_role("link").first.click()
    expect(page.locator(".turns [aria-current]")).to_be_visible()

    page.get_by_role("link", name="Sessions").click()
    page.get_by_label("Agent", exact=True).select_option("Claude")
    page.get_by_label("Filter by title").fill("canary")
    expect(page.locator(".sessions li .title")).to_have_text([CLAUDE_TITLE])


def test_held_request_of_each_agent_can_be_edited_or_rejected(tmp_path):
    find_chromium()
    run_in_namespace(intercept_agent_requests, tmp_path)
