"""The output filter of `codex-api output run`."""

import re
import sys

import pytest

from codexbudget import tools
from policies import get_image_settings
from processes import run_codex_api


@pytest.mark.subprocess
def test_run_command_neutralizes_terminal_escape_sequences():
    # A colour, a window title, a clipboard write, a terminal reset, an 8-bit CSI and a backspace.
    text = "\x1b[31mred\x1b[0m \x1b]0;title\x07 \x1b]52;c;aGk=\x1b\\ \x1bc \x9b2J \x08"
    result = tools.run_command([sys.executable, "-X", "utf8", "-c", f"print({text!a})"])
    assert result.display_text == r"red \x1b]0;title\x07 \x1b]52;c;aGk=\x1b\ \x1bc \x9b2J \x08"
    assert tools.read_output(result.id) == f"{text}\n".encode()


def test_output_run_truncates_output_in_sandbox_and_stores_it(make_budget, backend, project):
    installation = make_budget(sandbox=get_image_settings()).installation
    installation.sandbox_backend = backend
    installation.projects.approve(project)
    script = "echo $HOME; seq 500; echo an error >&2; seq 500; exit 3"
    output = run_codex_api("output", "run", "--", "sh", "-c", script, cwd=project, status=3).stdout
    assert (output.split()[0], "an error" in output, output.count("\n") < 50) == ("/sandbox/home", True, True)
    name = re.search(r"show (\w+)", output)[1]
    assert run_codex_api("output", "show", name, cwd=project).stdout.count("\n") == 1002
    run_codex_api("output", "remove", name, cwd=project)
    run_codex_api("output", "show", name, cwd=project, status=2)
