"""The tunnel, including a guest that violates its protocol."""

import os
import socket
import struct

import anyio
import pytest
from anyio.abc import UNIXSocketStream

from codexbudget.sandbox import Channel, Tunnel, TunnelError, TunnelService, _tunnel

pytestmark = pytest.mark.anyio
OPEN, DATA, _, CLOSE, CREDIT = range(5)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def stream_pair():
    left, right = socket.socketpair()
    async with (
        await UNIXSocketStream.from_socket(left) as host,
        await UNIXSocketStream.from_socket(right) as guest,
    ):
        yield host, guest


@pytest.fixture
def host_stream(stream_pair):
    return stream_pair[0]


@pytest.fixture
def guest_stream(stream_pair):
    return stream_pair[1]


def encode_frame(frame_type, channel, value=0):
    return struct.pack(">BII", frame_type, channel, value)


async def echo_data(channel):
    async for data in channel:
        await channel.send(data)


async def test_stalled_channel_does_not_block_other_channels(host_stream, guest_stream):
    host = Tunnel({TunnelService.GATEWAY: echo_data, TunnelService.USAGE: Channel.wait_closed}, is_host=True)
    guest, payload, echoed = Tunnel({}, is_host=False), os.urandom(3_000_000), []

    async def upload_payload(channel):
        await channel.send(payload)
        await channel.send_eof()

    async def run_round_trip():
        channel = guest.open_channel(TunnelService.GATEWAY)
        background_tasks.start_soon(upload_payload, channel)
        echoed.append(await channel.read_all(len(payload)))

    with anyio.fail_after(30):
        async with anyio.create_task_group() as background_tasks:
            background_tasks.start_soon(host.run, host_stream, host_stream)
            background_tasks.start_soon(guest.run, guest_stream, guest_stream)
            background_tasks.start_soon(upload_payload, guest.open_channel(TunnelService.USAGE))
            async with anyio.create_task_group() as round_trip_tasks:
                for _ in range(8):
                    round_trip_tasks.start_soon(run_round_trip)
            assert await guest.open_channel(TunnelService.RUN).read_all(0) == b""
            background_tasks.cancel_scope.cancel()
    assert echoed == [payload] * 8


OPEN_FRAME = encode_frame(OPEN, 2, TunnelService.USAGE)


@pytest.mark.parametrize(
    ("frames", "expected_message"),
    [
        (encode_frame(9, 2), "unknown type"),
        (OPEN_FRAME + encode_frame(DATA, 2, 2**31), "exceeds the limit"),
        (OPEN_FRAME + (encode_frame(DATA, 2, 65_536) + bytes(65_536)) * 5, "window"),
        (OPEN_FRAME + encode_frame(CREDIT, 2, 1), "window"),
        (OPEN_FRAME + OPEN_FRAME, "already open"),
        (encode_frame(OPEN, 3, TunnelService.USAGE), "reserved for this side"),
    ],
    ids=["frame type", "frame size", "data window", "credit window", "duplicate id", "reserved id"],
)
async def test_protocol_violation_by_guest_closes_tunnel(host_stream, guest_stream, frames, expected_message):
    host = Tunnel({TunnelService.USAGE: Channel.wait_closed}, is_host=True)
    with anyio.fail_after(60):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(guest_stream.send, frames)
            with pytest.raises(TunnelError, match=expected_message):
                await host.run(host_stream, host_stream)
            tasks.cancel_scope.cancel()


async def test_guest_that_does_not_read_closes_tunnel(host_stream, guest_stream, monkeypatch):
    assert _tunnel.MAX_UNSENT_BYTES <= 8 * 1024 * 1024
    monkeypatch.setattr(_tunnel, "MAX_UNSENT_BYTES", 1_000)
    host = Tunnel({}, is_host=True)
    # Each unknown service is rejected with a frame. The unbuffered stream has no reader, so those accumulate.
    sink, unread_stream = anyio.create_memory_object_stream()
    await guest_stream.send(encode_frame(OPEN, 2, 99) * 500)
    with sink, unread_stream, anyio.fail_after(30), pytest.raises(TunnelError, match="does not read"):
        await host.run(host_stream, sink)


async def test_channel_above_limit_is_closed(host_stream, guest_stream):
    host = Tunnel({TunnelService.USAGE: Channel.wait_closed}, is_host=True)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(host.run, host_stream, host_stream)
        await guest_stream.send(
            b"".join(encode_frame(OPEN, 2 * number, TunnelService.USAGE) for number in range(513))
        )
        assert await guest_stream.receive() == encode_frame(CLOSE, 1_024)
        tasks.cancel_scope.cancel()
