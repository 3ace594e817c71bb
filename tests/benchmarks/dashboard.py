"""Times the dashboard in Chromium on a large history, from each action to the frame that shows its result."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from big_history import LONG_SESSION, fill_history
from browsers import launch_chromium

UNREACHABLE_URL = "http://127.0.0.1:1"
SEARCH_QUERIES = ["function", "frame", "sample", "keyword", "default value", "generator", "zebra"]
# Resolves, with the page's own clock, after the first frame that has the selector and waits for nothing.
WAIT_FOR_FRAME = """(selector) => new Promise((done) => {
  const observer = new MutationObserver(() => {
    if (!document.querySelector(selector) || document.querySelector(".loading")) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => done(performance.now())));
  });
  observer.observe(document, { childList: true, subtree: true });
})"""
AFTER_CLICK = f"""async ([target, selector]) => {{
  const started = performance.now();
  document.querySelector(target).click();
  return await ({WAIT_FOR_FRAME})(selector) - started;
}}"""
AFTER_TYPING = f"""async (query) => {{
  const [started, field] = [performance.now(), document.getElementById("search")];
  field.value = query;
  field.dispatchEvent(new Event("input"));
  return await ({WAIT_FOR_FRAME})(".search-results, .narrow .empty") - started;
}}"""


@contextmanager
def run_hub(history, home):
    environment = {"HOME": home, "CCXRAY_HOME": str(history), "CODEX_API_HOME": f"{home}/budget"}
    environment |= {f"{name}_BASE_URL": UNREACHABLE_URL for name in ("ANTHROPIC", "OPENAI", "XAI")}
    command = [Path(sys.executable).with_name("ccxray"), "serve", "--port", "0", "--json"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as hub:
        try:
            yield json.loads(hub.stdout.readline())["dashboard"]
        finally:
            hub.terminate()


def measure_visit(browser, link, query):
    """Yield each action's name and duration, in a new browser profile with an empty cache."""
    with browser.new_context(viewport={"width": 1600, "height": 960}) as context:
        page = context.new_page()
        page.add_init_script(f"window.drawn = ({WAIT_FOR_FRAME})('.session-list')")
        page.goto(link, wait_until="commit")
        yield "First view, logging in", page.evaluate("window.drawn")
        page.get_by_text("Live", exact=True).wait_for(timeout=0)
        page.reload(wait_until="commit")
        yield "First view, again", page.evaluate("window.drawn")
        time.sleep(2)
        steps = {
            "Projects and sessions": ("nav [href='#/sessions']", ".sessions li"),
            "A session of 2,000 turns": (f".sessions [href$='session={LONG_SESSION}']", ".turns li"),
            "One of its turns": (".turns li:last-child a", ".timeline"),
        }
        for name, step in steps.items():
            yield name, page.evaluate(AFTER_CLICK, step)
            time.sleep(0.3)
        yield "Search, from the last key", page.evaluate(AFTER_TYPING, query)
        yield (
            "Tokens of 24 hours",
            page.evaluate(AFTER_CLICK, ("nav [href='#/tokens']", ".page-content:not(.narrow)")),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--history", type=Path, help="one that big_history.py has made; by default a new one")
    parser.add_argument("--turns", type=int, default=100_000, help="for a new one (default: %(default)s)")
    options, times = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as home:
        history = options.history or fill_history(Path(home, "history"), options.turns)
        with run_hub(history.absolute(), home) as link, launch_chromium() as browser:
            for query in SEARCH_QUERIES:
                for name, milliseconds in measure_visit(browser, link, query):
                    times.setdefault(name, []).append(milliseconds)
    print(f"{'ms':28}{'median':>8}{'worst':>8}")
    for name, samples in times.items():
        print(f"{name:28}{statistics.median(samples):8.0f}{max(samples):8.0f}")


if __name__ == "__main__":
    main()
