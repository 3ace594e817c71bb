"""Types documentation examples into a shell, with every provider pointed at one fake."""

import os
import re
import signal
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import tomlkit

from ccxray_core.hub import running_hubs
from codexbudget import Budget, Installation
from policies import KEY, build_policy_text
from providers import build_provider_tables
from terminal import Terminal

_PROMPT = re.compile(r"<status (\d+)>")
_PROMPT_RESPONSES = {
    "[y/N]: ": "y",
    "API key: ": KEY,
    "Where did you see that use is free?: ": "The usage page",
}


class DocsRunner(ExitStack):
    """A shell in `~/my-project`, with an installation that is already set up."""

    def __init__(self, home, provider, **environment):
        super().__init__()
        self.home, self.provider, self.project = home, provider, home / "my-project"
        self.substitutions = {}
        """Replacements for the placeholders in examples, such as a host name."""
        self.output = ""
        """The output of the last command."""
        self.project.mkdir()
        self.policy = tomlkit.parse(
            build_policy_text(daily_tokens=2_000_000, **build_provider_tables(provider))
        )
        with closing(Budget.create(home / "state", self.policy.as_string())) as budget:
            budget.installation.projects.approve(self.project)
            for name in self.policy["providers"]:
                budget.installation.keys.set(name, KEY)
        self.installation = self.enter_context(closing(Installation(home / "state")))
        self.environment = {
            **environment,
            "PATH": f"{Path(sys.executable).parent}:{environment.get('PATH', '/usr/bin:/bin')}",
            "PS1": "<status $?>",
            "BROWSER": "true",
            **dict.fromkeys(("OPENAI_BASE_URL", "XAI_BASE_URL"), provider.base_url),
            "ANTHROPIC_BASE_URL": provider.url,
        }
        self.callback(self._stop_hubs)
        self.open_shell()

    def open_shell(self, **variables):
        arguments = "--norc", "--noediting", "+o", "history"
        shell = Terminal(*arguments, program="bash", cwd=self.project, env=self.environment | variables)
        self.shell = self.enter_context(shell)
        self.callback(shell.press, "\x03")
        shell.wait_for(lambda: _PROMPT.search(shell.written.decode()))

    def write(self, name, text):
        (path := self.project / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def apply(self, tables):
        """Merge the TOML text `tables` into the policy, and approve the result."""
        for key, value in tomlkit.parse(tables).unwrap().items():
            should_merge = isinstance(value, dict) and key in self.policy
            self.policy[key] = self.policy[key].unwrap() | value if should_merge else value
        self.installation.policy.apply(self.installation.policy.review(self.policy.as_string()))

    def start(self, command):
        if digests := re.findall(r"\b[0-9a-f]{12,}\b", self.output):
            self.substitutions["DIGEST"] = digests[-1]
        for example, replacement in self.substitutions.items():
            command = command.replace(example, replacement)
        self.shell.written, self._handled_offset = b"", 0
        self.shell.press(f"{command}\r")

    def run(self, command, status=0):
        self.start(command)
        return self.finish(status)

    def finish(self, status=0):
        self.shell.wait_for(self._has_ended, 240)
        assert int(_PROMPT.search(self.output)[1]) == status, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def interrupt(self):
        """Press Ctrl+C until the shell prompt returns, because the agents need it twice."""
        for _ in range(200):
            self.shell.press("\x03")
            self.shell.read_for(0.3)
            if self._has_ended():
                # A Ctrl+C that arrived in raw mode is now the start of the shell's next input line.
                self.shell.press("\recho back $((1 + 1))\r")
                self.shell.wait_for(lambda: re.search(rb"back 2\s+<status", self.shell.written))
                return
        raise AssertionError(self.shell.text)

    def _stop_hubs(self):
        """Stop the hubs, because one that `ccxray open` started would wait for a browser."""
        for hub in running_hubs(self.home / "ccxray"):
            with suppress(ProcessLookupError):
                os.kill(hub.pid, signal.SIGTERM)

    def _has_ended(self):
        self.output = self.shell.written.decode(errors="replace")
        for prompt, response in _PROMPT_RESPONSES.items():
            if self.output[self._handled_offset :].endswith(prompt):
                self._handled_offset = len(self.output)
                self.shell.press(f"{response}\r")
        return _PROMPT.search(self.output)
