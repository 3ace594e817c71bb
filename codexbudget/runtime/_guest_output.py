"""The destinations of a sandboxed command's output: a bounded buffer, or one of the host's text streams."""

import codecs
from collections.abc import Awaitable, Callable
from typing import Final, TextIO

import anyio

from ..errors import Code, SandboxError

MAX_CAPTURED_BYTES: Final = 256 * 1024 * 1024


class OutputBuffer:
    """Captures up to `MAX_CAPTURED_BYTES` of one stream. `bytes(buffer)` is the output so far."""

    def __init__(self) -> None:
        self._content = bytearray()

    def __bytes__(self) -> bytes:
        return bytes(self._content)

    async def append(self, chunk: bytes) -> None:
        """Append `chunk`. Raise `SandboxError`, which kills the command, if the limit is exceeded."""
        self._content += chunk
        if len(self._content) > MAX_CAPTURED_BYTES:
            message = (
                f"The command was killed, because its captured output exceeded {MAX_CAPTURED_BYTES:,} bytes."
            )
            raise SandboxError(Code.SANDBOX_FAILED, message, "Redirect its output to a file in the project.")


def create_print_sink(stream: TextIO) -> Callable[[bytes], Awaitable[None]]:
    """Return an async sink that decodes UTF-8 chunks incrementally and prints them to `stream`."""
    # Decode to text, because a notebook's streams do not accept bytes.
    decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode

    async def print_chunk(chunk: bytes) -> None:
        await anyio.to_thread.run_sync(lambda: print(decode(chunk), end="", file=stream, flush=True))

    return print_chunk
