"""A command on a pseudo-terminal, with an emulated screen that tests can read."""

import os
import select
import subprocess
import termios
import time
from contextlib import suppress

import pyte

from processes import CODEX_API, build_user_environment


class Terminal:
    """Runs `program` with `arguments` on a pseudo-terminal, and kills it on exit."""

    def __init__(self, *arguments, cwd, program=CODEX_API, env=None):
        self.written = b""
        self.screen = pyte.Screen(140, 60)
        self._stream = pyte.ByteStream(self.screen)
        self._master, self.slave = os.openpty()
        termios.tcsetwinsize(self._master, (60, 140))
        self.modes_before = termios.tcgetattr(self.slave)
        self.process = subprocess.Popen(
            [program, *arguments],
            cwd=cwd,
            env=build_user_environment(TERM="xterm-256color", **env or {}),
            preexec_fn=lambda: os.login_tty(self.slave),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_exception):
        self.process.kill()
        self.process.wait()
        for descriptor in (self._master, self.slave):
            with suppress(OSError):
                os.close(descriptor)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display if line.strip())

    def press(self, keys):
        os.write(self._master, keys.encode())

    def enter(self, line):
        """Type `line` and press Enter, after a pause: Codex treats an immediate Enter as part of a paste."""
        self.press(line)
        self.wait_for(line)
        self.read_for(0.3)
        self.press("\r")

    def resize(self, rows, columns):
        self.screen.resize(rows, columns)
        termios.tcsetwinsize(self._master, (rows, columns))

    def read_for(self, seconds):
        """Feed output to the screen for `seconds`, replying to cursor position and device queries."""
        deadline = time.monotonic() + seconds
        while select.select([self._master], [], [], max(0, deadline - time.monotonic()))[0]:
            data = os.read(self._master, 65536)
            self.written += data
            self._stream.feed(data)
            for query, reply in ((b"\x1b[6n", "\x1b[1;1R"), (b"\x1b[c", "\x1b[?62c")):
                if query in data:
                    self.press(reply)
            if time.monotonic() > deadline:
                return

    def wait_for(self, expected, timeout_seconds=60):
        """Wait until the screen shows the text `expected`, ignoring whitespace, or `expected()` is true."""
        is_satisfied = (
            expected
            if callable(expected)
            else lambda: "".join(expected.split()) in "".join(self.text.split())
        )
        deadline = time.monotonic() + timeout_seconds
        while not is_satisfied():
            assert time.monotonic() < deadline, f"{expected!r} never appeared:\n{self.text}"
            self.read_for(0.05)

    def wait_for_exit(self):
        self.wait_for(lambda: self.process.poll() is not None)
        self.read_for(0.1)
        return self.process.returncode
