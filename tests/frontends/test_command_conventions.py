"""Conventions for every command of both programs: exit statuses, `--json` and prompts."""

import json
import re
from functools import partial

import pytest

from docs_parser import get_options, list_commands
from fork_server import start_command_runner
from turns import write_transcript

COMMANDS = list_commands()
ARGUMENTS = {
    "codex-api run": "--no-sandbox true",
    "codex-api policy apply": "new.toml",
    "codex-api credentials set": "openai",
    "codex-api credentials remove": "xai",
    "codex-api checkpoint create": "saved a.txt",
    "codex-api checkpoint preview": "saved",
    "codex-api checkpoint restore": "saved",
    "codex-api checkpoint remove": "other",
    "codex-api protect add": "new.toml",
    "codex-api protect remove": "new.toml",
    "codex-api project remove": "elsewhere",
    "codex-api skills stage": "tidy",
    "codex-api skills inspect": "tidy",
    "codex-api skills approve": "tidy --digest 0",
    "codex-api skills remove": "other",
    "codex-api tools verify": "--evidence seen --calls 1",
    "codex-api output run": "true",
    "codex-api output show": "0",
    "codex-api output remove": "0",
    "codex-api grant": "--tokens 1",
    "codex-api team approve": "ask_0",
    "codex-api team decline": "ask_0",
    "codex-api team defaults": "--daily Daily=100",
    "codex-api team join": "web-1.json",
    "codex-api team member add": "web-2 --project web --url https://127.0.0.1:1 --invite web-2.json",
    "codex-api team member rotate": "web-1 --url https://127.0.0.1:1 --invite again.json",
    "codex-api team member revoke": "web-2",
    "codex-api team member set": "web-1 --daily Daily=200",
    "codex-api team move": "--database nowhere",
    "codex-api team project": "web --daily Daily=300",
    "codex-api team request": "--tokens 1",
    "codex-api team transfer": "--to web-1 --tokens Daily=1",
    "ccxray search": "bug",
    "ccxray prune": "--session latest",
    "ccxray herdr sidebar": "install",
    "ccxray herdr keys": "install",
    "ccxray herdr launch": "claude",
    "ccxray herdr open": "doctor",
}
SETUP_COMMAND_LINES = (
    "codex-api project add",
    "codex-api run --no-sandbox true",
    "codex-api checkpoint create saved a.txt",
    "codex-api skills stage tidy",
    "codex-api team init",
    "codex-api team member add web-1 --project web --url https://127.0.0.1:1 --invite web-1.json",
    "codex-api billing free-only --yes",
)
# These run until they are stopped, or for seconds. tests/docs/test_docs.py starts them.
LONG_RUNNING_COMMANDS = {
    "codex-api serve",
    "codex-api team serve",
    "ccxray serve",
    "ccxray open",
    "codex-api demo",
}
PROMPTING_COMMANDS = {
    *("codex-api " + name for name in ("setup", "retire", "policy apply", "checkpoint restore")),
    *("codex-api billing " + name for name in ("metered", "verify", "probe")),
    "codex-api team certificate",
    "codex-api team join",
    "ccxray prune",
}
REPORT_NAME_PATTERN = (
    "list|show|status|usage|report|doctor|check|preview|inspect|requests|prices|explain|why|search|quota|top"
    "|handoff|native|summary|footprint|control"
)


@pytest.fixture
def run_process():
    """Run a command line in a fork, which avoids hundreds of interpreter starts."""
    with start_command_runner() as run:
        yield partial(run, env={"PATH": "/usr/bin:/bin"}, block_stdin=True)


def build_command_line(name):
    """Return the command `name` with its required arguments, and with `--json` if it accepts that."""
    json_flag = " --json" if "--json" in get_options(COMMANDS[name]) else ""
    return f"{name} {ARGUMENTS.get(name, '')}{json_flag}"


def set_up_installation(budget, home, project, run_process):
    """Create a policy file, checkpoint, skill, team and transcript, so that commands have data to use."""
    policy_text = (budget.installation.path / "policy.toml").read_text()
    (project / "new.toml").write_text(policy_text.replace("10000", "20000"))
    (project / "a.txt").write_text("before")
    (project / "tidy").mkdir()
    (project / "tidy/SKILL.md").write_text("---\nname: tidy\ndescription: Tidies up\n---\nTidy up.\n")
    write_transcript(home)
    for line in SETUP_COMMAND_LINES:
        result = run_process(line, cwd=project)
        assert result.returncode == 0, result
    (project / "a.txt").write_text("after")


@pytest.mark.subprocess
def test_unknown_option_exits_with_2_and_changes_nothing(home, run_process):
    for name in COMMANDS:
        result = run_process(f"{name} --no-such-option")
        assert (result.returncode, result.stdout, "Usage:" in result.stderr) == (2, "", True), result
    assert list(home.iterdir()) == []


@pytest.mark.subprocess
def test_group_help_truncates_no_summary(run_process):
    for group in sorted({name.rpartition(" ")[0] for name in COMMANDS}):
        result = run_process(f"{group} --help")
        assert (result.returncode, "..." in result.stdout.split("Commands:")[1]) == (0, False), result


def test_every_report_accepts_json_except_raw_output():
    reports = [name for name in COMMANDS if re.search(f"({REPORT_NAME_PATTERN})$", name)]
    assert [name for name in reports if "--json" not in get_options(COMMANDS[name])] == [
        "codex-api output show"
    ]


@pytest.mark.subprocess
@pytest.mark.parametrize("is_set_up", [False, True])
def test_command_without_terminal_exits_and_prints_json_or_error(
    is_set_up, home, project, run_process, request
):
    if is_set_up:
        set_up_installation(request.getfixturevalue("budget"), home, project, run_process)
    violations = []
    for name in (name for name in COMMANDS if name not in LONG_RUNNING_COMMANDS):
        line = build_command_line(name)
        # Only `credentials set` may read stdin.
        result = run_process(line, cwd=project, block_stdin=name != "codex-api credentials set")
        status, stdout, stderr = result.returncode, result.stdout, result.stderr
        if status not in (0, 1, 2) or "Traceback" in stderr or (status and not stdout + stderr):
            violations.append(result)
        elif "Missing argument" in stderr or "Missing option" in stderr:
            violations.append(f"{line} needs an entry in ARGUMENTS")
        elif is_set_up and name in PROMPTING_COMMANDS and (status != 2 or "pass --" not in stderr.lower()):
            violations.append(f"{line} did not name its flag: {stderr}")
        elif line.endswith("--json") and (stdout or not status) and name != "ccxray export":
            json.loads(stdout)
    assert violations == []
