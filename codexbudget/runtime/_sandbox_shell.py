"""`SandboxShell`, which runs an agent's setup scripts inside a running sandbox."""

from collections.abc import Mapping

from ..sandbox import CommandStreams, SandboxConnection
from ._guest_output import OutputBuffer


class SandboxShell:
    """The `GuestShell` of one command. `GuestShell` documents its methods.

    Args:
        connection: The connection to the sandbox.
        env: The environment variables of each script.
        cached_outputs: The results of `run_script_once` by script, which the sandbox's commands share.
    """

    def __init__(
        self, connection: SandboxConnection, env: Mapping[str, str], cached_outputs: dict[str, bytes]
    ) -> None:
        self._connection, self._env, self._cached_outputs = connection, env, cached_outputs

    async def run_script(self, script: str) -> bytes:
        stdout = OutputBuffer()
        streams = CommandStreams(stdout=stdout.append, stderr=OutputBuffer().append)
        await self._connection.run_command(["/bin/sh", "-c", script], self._env, "/", streams)
        return bytes(stdout)

    async def run_script_once(self, script: str) -> bytes:
        if script not in self._cached_outputs:
            self._cached_outputs[script] = await self.run_script(script)
        return self._cached_outputs[script]
