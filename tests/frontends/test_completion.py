"""Shell completion, set up with the lines in docs/upkeep.md."""

import subprocess
import sys
from pathlib import Path

import pytest

from processes import build_user_environment, run_program

BIN_DIRECTORY = Path(sys.executable).parent
CASES = [("codex-api", "billing met", "metered"), ("ccxray", "usa", "usage"), ("ccxray", "cl", "claude")]

pytestmark = pytest.mark.subprocess


def get_completion_variable(program):
    return f"_{program.upper().replace('-', '_')}_COMPLETE"


@pytest.mark.parametrize(("program", "typed_text", "expected"), CASES)
def test_bash_completes_command_names_without_creating_state(program, typed_text, expected, home):
    script = f"""
        eval "$({get_completion_variable(program)}=bash_source {program})"
        read -ra words <<< "$(complete -p {program})"
        COMP_WORDS=({program} {typed_text}) COMP_CWORD={len(typed_text.split())}
        "${{words[-2]}}" {program}
        echo "${{COMPREPLY[@]}}"
    """
    env = build_user_environment(PATH=f"{BIN_DIRECTORY}:/usr/bin:/bin")
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True, timeout=120) == f"{expected}\n"
    assert list(home.iterdir()) == []


@pytest.mark.parametrize("shell", ["zsh", "fish"])
@pytest.mark.parametrize(("program", "typed_text", "expected"), CASES)
def test_zsh_and_fish_scripts_complete_command_names(shell, program, typed_text, expected):
    source = run_program(
        str(BIN_DIRECTORY / program), env={get_completion_variable(program): f"{shell}_source"}
    ).stdout
    assert f"{get_completion_variable(program)}={shell}_complete" in source
    position = str(len(typed_text.split())) if shell == "zsh" else typed_text.split()[-1]
    env = {
        get_completion_variable(program): f"{shell}_complete",
        "COMP_WORDS": f"{program} {typed_text}",
        "COMP_CWORD": position,
    }
    assert expected in run_program(str(BIN_DIRECTORY / program), env=env).stdout.replace(",", " ").split()[:2]
