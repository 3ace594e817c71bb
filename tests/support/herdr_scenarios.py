"""Scenarios that run the real Codex CLI in the panes of the fake Herdr."""

import json

from agent_clis import assert_equal
from agent_setup import CODEX_READY_TEXT, build_custom_provider_settings, set_up_codex
from ccxray_core import History
from ccxray_core.testing import Step, say
from fake_herdr import PLUGIN, FakeHerdr
from herdr_fixtures import COMMAND_DIRECTORY
from policies import MODEL
from polling import wait_until


def submit_codex_prompt(pane, prompt):
    """Wait for Codex to start in `pane`, and submit `prompt`."""
    pane.wait_for(CODEX_READY_TEXT)
    # After rapidly typed characters, Codex briefly treats Enter as a pasted newline. A bracketed paste has an
    # explicit end, so Enter submits as soon as the prompt is displayed.
    pane.press(f"\x1b[200~{prompt}\x1b[201~")
    pane.wait_for(prompt)
    pane.press("\r")


def run_two_codex_panes(machine, schema):
    """Launch Codex twice in one directory, and assert that each badge shows its own session."""
    set_up_codex(machine, **build_custom_provider_settings(machine), model=MODEL)
    machine.provider.play(
        lambda request: Step(
            [say("Done.")], input_tokens=404_000 if "big job" in json.dumps(request.body) else 47_500
        )
    )
    environment = machine.environment | {"PATH": f"{COMMAND_DIRECTORY}:{machine.environment['PATH']}"}
    with FakeHerdr(environment, schema=schema) as herdr:
        herdr.link(PLUGIN)
        herdr.focused, panes = herdr.add_pane(cwd=machine.project), []
        for _ in range(2):
            herdr.invoke("launch-codex")
            panes.append(herdr.focused)
            herdr.focused.wait_for(CODEX_READY_TEXT)
            herdr.detect_agent(herdr.focused, "codex")
            assert_equal(herdr.get_badge(herdr.focused)["note"], ("ready", "neutral"))
        herdr.move_pane(panes[0], "w2")
        submit_codex_prompt(panes[0], "A small job")
        wait_until(lambda: herdr.get_badge(panes[0])["context"] != ("?", "neutral"), 60)
        assert_equal(herdr.get_badge(panes[1])["note"], ("ready", "neutral"))

        herdr.replies["*"] = "internal_error"
        submit_codex_prompt(panes[1], "A big job")
        panes[1].wait_for("Done.")
        herdr.replies.clear()
        wait_until(lambda: herdr.get_badge(panes[1])["context"] != ("?", "neutral"), 60)
        assert_equal(herdr.get_badge(panes[0])["context"], ("░░░░░░░░░░░░░░▂    10%", "green"))
        assert_equal(herdr.get_badge(panes[1])["context"], ("░░░░░░░░░░░░░░█    85%", "red"))
        with History.open(environment["CCXRAY_HOME"]) as history:
            for pane, title in zip(panes, ("small job", "big job"), strict=True):
                wait_until(
                    lambda pane=pane, title=title: (
                        herdr.get_badge(pane)["note"][0] == f"{history.totals(session=title).cost} · now"
                    )
                )
