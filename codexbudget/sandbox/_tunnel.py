"""A multiplexer that carries many byte streams over one pair of pipes. Host and guest both run it.

Invariants:

- The peer is untrusted. It can name a service, but never an address.
- Frame size, open channels and buffered bytes are bounded. A channel above `MAX_CHANNELS` is rejected, and a
  peer that exceeds any other bound is disconnected.
- The read loop never waits for a channel or for the write loop, so a stalled channel cannot stall the others.
"""

import itertools
import struct
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from enum import IntEnum
from typing import Final

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream, ByteStream, TaskGroup
from anyio.streams.buffered import BufferedByteReceiveStream

MAX_FRAME_BYTES: Final = 64 * 1024
MAX_CHANNELS: Final = 512
WINDOW_BYTES: Final = 256 * 1024
MAX_UNSENT_BYTES: Final = 8 * 1024 * 1024

DISCONNECT_ERRORS: Final = (anyio.BrokenResourceError, anyio.ClosedResourceError, ConnectionError)

# Frame type, channel id and a value: the service for OPEN, the payload length for DATA, and the number of
# consumed bytes for CREDIT.
_FRAME_HEADER: Final = struct.Struct(">BII")
_OPEN, _DATA, _EOF, _CLOSE, _CREDIT = range(5)
_SEND_HIGH_WATER_BYTES: Final = 1024 * 1024
_LINGER_SECONDS: Final = 1


class TunnelService(IntEnum):
    """The id of a service that one side of the tunnel can open on the other. It is not a TCP port."""

    GATEWAY = 1
    USAGE = 2
    CHECK = 3
    RUN = 4
    STDIO = 5
    DOWNLOADS = 6
    DEV_SERVER = 7
    TOOLS = 8


class TunnelError(Exception):
    """The peer violated the tunnel protocol or exceeded a size limit."""


class _ResettableEvent:
    """An event that resets after each notification, so that it can be awaited repeatedly."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()

    def notify_all(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None


class Channel(ByteStream):
    """One bidirectional byte stream in a tunnel, with credit-based flow control.

    Args:
        tunnel: The tunnel that carries the channel.
        channel_id: The id that identifies the channel in frame headers.

    Attributes:
        id: The channel id. It is odd if the host opened the channel, and even if the guest did.
    """

    def __init__(self, tunnel: Tunnel, channel_id: int) -> None:
        self.id, self._tunnel = channel_id, tunnel
        self._receive_buffer = bytearray()
        self._send_window_bytes = self._receive_window_bytes = WINDOW_BYTES
        self._has_received_eof = self._is_closed = False
        self._state_changed = _ResettableEvent()

    @property
    def is_closed(self) -> bool:
        """Whether either side has closed the channel."""
        return self._is_closed

    async def receive(self, max_bytes: int = MAX_FRAME_BYTES) -> bytes:
        """Wait for data, and return flow-control credit to the peer as the data is consumed.

        Args:
            max_bytes: The maximum number of bytes to return.

        Returns:
            At least one byte.

        Raises:
            anyio.EndOfStream: The buffer is empty, and the peer sent EOF or the channel is closed.
        """
        while not self._receive_buffer:
            if self._has_received_eof or self._is_closed:
                raise anyio.EndOfStream
            await self._state_changed.wait()
        data = bytes(self._receive_buffer[:max_bytes])
        del self._receive_buffer[:max_bytes]
        consumed_bytes = WINDOW_BYTES - self._receive_window_bytes - len(self._receive_buffer)
        if consumed_bytes >= WINDOW_BYTES // 4 and not self._is_closed:
            self._receive_window_bytes += consumed_bytes
            self._tunnel.queue_frame(_CREDIT, self.id, consumed_bytes)
        return data

    async def send(self, item: bytes) -> None:
        """Queue data for the peer, waiting while the send window or the tunnel's buffer is full.

        Args:
            item: The bytes to send.

        Raises:
            anyio.BrokenResourceError: The channel is closed.
        """
        remaining = memoryview(item)
        while remaining:
            await self._tunnel.wait_for_capacity()
            if self._is_closed:
                raise anyio.BrokenResourceError
            if chunk_size := min(len(remaining), self._send_window_bytes, MAX_FRAME_BYTES):
                self._send_window_bytes -= chunk_size
                self._tunnel.queue_frame(_DATA, self.id, chunk_size, remaining[:chunk_size])
                remaining = remaining[chunk_size:]
            else:
                await self._state_changed.wait()

    async def send_eof(self) -> None:
        """Signal the end of the outgoing data. The channel can still receive."""
        self._tunnel.queue_frame(_EOF, self.id)

    async def aclose(self) -> None:
        """Close both directions and notify the peer."""
        if self._tunnel.channels.pop(self.id, None):
            self._tunnel.queue_frame(_CLOSE, self.id)
        self.handle_frame(_CLOSE)

    async def wait_closed(self) -> None:
        """Wait until either side closes the channel."""
        while not self._is_closed:
            await self._state_changed.wait()

    async def read_all(self, max_bytes: int) -> bytes:
        """Read until the end of the stream.

        Args:
            max_bytes: The maximum total size.

        Returns:
            All the received data.

        Raises:
            TunnelError: The peer sent more than `max_bytes`.
        """
        buffer = bytearray()
        async for data in self:
            buffer += data
            if len(buffer) > max_bytes:
                raise TunnelError(f"a message exceeds the limit of {max_bytes:,} bytes")
        return bytes(buffer)

    def handle_frame(self, frame_type: int, value: int = 0, data: bytes = b"") -> None:
        """Apply a frame to the channel's state. Raise `TunnelError` on a flow-control violation."""
        credit_bytes = value if frame_type == _CREDIT else 0
        if len(data) > self._receive_window_bytes or self._send_window_bytes + credit_bytes > WINDOW_BYTES:
            raise TunnelError(f"the peer exceeded the flow-control window of channel {self.id}")
        self._receive_buffer += data
        self._receive_window_bytes -= len(data)
        self._send_window_bytes += credit_bytes
        self._has_received_eof |= frame_type == _EOF
        self._is_closed |= frame_type == _CLOSE
        self._state_changed.notify_all()


ChannelHandler = Callable[[Channel], Awaitable[None]]


class Tunnel:
    """One end of a multiplexed connection between the host and the guest.

    Args:
        services: The handler for each service that the peer may open.
        is_host: Whether this is the host's end, which allocates the odd channel ids.

    Attributes:
        channels: The open channels, by id.
    """

    def __init__(self, services: Mapping[TunnelService, ChannelHandler], *, is_host: bool) -> None:
        self.channels: dict[int, Channel] = {}
        self._services, self._local_id_parity = services, int(is_host)
        self._channel_ids = itertools.count(2 + self._local_id_parity, 2)
        self._send_buffer = bytearray()
        self._frame_queued, self._buffer_flushed = _ResettableEvent(), _ResettableEvent()
        self._is_closed = False

    def open_channel(self, service: TunnelService) -> Channel:
        """Open a channel to a service of the peer.

        Args:
            service: The service to connect to.

        Returns:
            The new channel. It is already closed if the tunnel is closed.
        """
        channel = Channel(self, next(self._channel_ids))
        if self._is_closed:
            channel.handle_frame(_CLOSE)
        else:
            self.channels[channel.id] = channel
            self.queue_frame(_OPEN, channel.id, service)
        return channel

    async def run(self, source: ByteReceiveStream, sink: ByteSendStream) -> None:
        """Exchange frames until the peer disconnects, then close every channel.

        Args:
            source: The stream from the peer.
            sink: The stream to the peer.

        Raises:
            TunnelError: The peer violated the protocol.
        """
        protocol_error = None
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._write_frames, sink)
                try:
                    with suppress(anyio.IncompleteRead, *DISCONNECT_ERRORS):
                        await self._read_frames(BufferedByteReceiveStream(source), tasks)
                except TunnelError as error:
                    protocol_error = error
                tasks.cancel_scope.cancel()
        finally:
            self._is_closed = True
            self._buffer_flushed.notify_all()
            for channel in self.channels.values():
                channel.handle_frame(_CLOSE)
        if protocol_error:
            raise protocol_error

    async def _read_frames(self, source: BufferedByteReceiveStream, tasks: TaskGroup) -> None:
        while True:
            frame_type, channel_id, value = _FRAME_HEADER.unpack(
                await source.receive_exactly(_FRAME_HEADER.size)
            )
            if frame_type > _CREDIT:
                raise TunnelError(f"the peer sent a frame of unknown type {frame_type}")
            if frame_type == _DATA and value > MAX_FRAME_BYTES:
                raise TunnelError(f"a frame of {value:,} bytes exceeds the limit of {MAX_FRAME_BYTES:,}")
            if len(self._send_buffer) > MAX_UNSENT_BYTES:
                raise TunnelError("the peer sends but does not read")
            data = await source.receive_exactly(value) if frame_type == _DATA else b""
            if frame_type == _OPEN:
                self._accept_channel(channel_id, value, tasks)
            elif channel := self.channels.get(channel_id):
                channel.handle_frame(frame_type, value, data)

    def _accept_channel(self, channel_id: int, service: int, tasks: TaskGroup) -> None:
        """Start the handler of `service`, or reject the channel if there is none or too many are open."""
        if channel_id in self.channels:
            raise TunnelError(f"the peer opened channel {channel_id}, which is already open")
        if channel_id % 2 == self._local_id_parity:
            raise TunnelError(f"the peer opened channel {channel_id}, whose id is reserved for this side")
        if service not in self._services or len(self.channels) >= MAX_CHANNELS:
            self.queue_frame(_CLOSE, channel_id)
            return
        self.channels[channel_id] = channel = Channel(self, channel_id)
        tasks.start_soon(_serve_channel, self._services[TunnelService(service)], channel)

    async def _write_frames(self, sink: ByteSendStream) -> None:
        with suppress(*DISCONNECT_ERRORS):
            while True:
                while not self._send_buffer:
                    await self._frame_queued.wait()
                frames, self._send_buffer = bytes(self._send_buffer), bytearray()
                self._buffer_flushed.notify_all()
                await sink.send(frames)

    def queue_frame(
        self, frame_type: int, channel_id: int, value: int = 0, data: bytes | memoryview = b""
    ) -> None:
        """Append a frame to the send buffer without waiting. Only the tunnel and its channels call this."""
        self._send_buffer += _FRAME_HEADER.pack(frame_type, channel_id, value)
        self._send_buffer += data
        self._frame_queued.notify_all()

    async def wait_for_capacity(self) -> None:
        """Wait until the send buffer is at most `_SEND_HIGH_WATER_BYTES`, or the tunnel is closed."""
        while len(self._send_buffer) > _SEND_HIGH_WATER_BYTES and not self._is_closed:
            await self._buffer_flushed.wait()


async def _serve_channel(handler: ChannelHandler, channel: Channel) -> None:
    async with channel:
        with suppress(*DISCONNECT_ERRORS):
            await handler(channel)


async def splice(channel: Channel, connection: ByteStream) -> None:
    """Copy data in both directions until both reach EOF or the peer closes `channel`.

    Args:
        channel: The tunnel channel. It is closed on return.
        connection: The local connection. It is closed on return.
    """

    async def copy_stream(source: ByteStream, sink: ByteStream) -> None:
        try:
            async for data in source:
                await sink.send(data)
            await sink.send_eof()
        except (*DISCONNECT_ERRORS, OSError):
            # Allow time for data in flight in the other direction, such as an error response.
            tasks.cancel_scope.deadline = anyio.current_time() + _LINGER_SECONDS
        if source is channel and channel.is_closed:
            tasks.cancel_scope.cancel()

    async with channel, connection, anyio.create_task_group() as tasks:
        tasks.start_soon(copy_stream, channel, connection)
        tasks.start_soon(copy_stream, connection, channel)
