"""An anyio byte stream over the file descriptor of a pipe or terminal."""

import errno
import os
from contextlib import suppress

import anyio
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint

# Larger than a pipe's buffer, so draining reads all the output of an exited command, but still terminates
# if a surviving child process keeps writing.
_MAX_DRAIN_BYTES = 2 * 1024 * 1024


class FileDescriptorStream(ByteStream):
    """A byte stream that takes ownership of `descriptor` and makes it non-blocking."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self._remaining_drain_bytes: int | None = None

    async def receive(self, max_bytes: int = 65536) -> bytes:
        await checkpoint()
        while True:
            try:
                data = os.read(self.descriptor, max_bytes)
            except BlockingIOError:
                if self._remaining_drain_bytes is not None:
                    raise anyio.EndOfStream from None
                with suppress(anyio.ClosedResourceError):
                    await anyio.wait_readable(self.descriptor)
                continue
            except OSError as error:
                # Reading a pseudo-terminal fails with EIO after its other end is closed.
                if error.errno != errno.EIO:
                    raise
                data = b""
            if self._remaining_drain_bytes is not None:
                if self._remaining_drain_bytes <= 0:
                    raise anyio.EndOfStream
                self._remaining_drain_bytes -= len(data)
            if not data:
                raise anyio.EndOfStream
            return data

    def start_draining(self) -> None:
        """Make `receive` end the stream once no data is ready, or after `_MAX_DRAIN_BYTES`."""
        self._remaining_drain_bytes = _MAX_DRAIN_BYTES
        anyio.notify_closing(self.descriptor)

    async def send(self, item: bytes) -> None:
        remaining = memoryview(item)
        while remaining:
            try:
                remaining = remaining[os.write(self.descriptor, remaining) :]
            except BlockingIOError:
                await anyio.wait_writable(self.descriptor)
            except OSError as error:
                raise anyio.BrokenResourceError from error

    async def send_eof(self) -> None:
        """Close the descriptor in both directions, because a pipe or terminal has no half-close."""
        await self.aclose()

    async def aclose(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
