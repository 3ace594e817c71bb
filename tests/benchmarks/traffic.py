"""Agent-like traffic, and a provider too fast to affect a measurement. To serve: PORT DELTAS GAP_MS."""

import asyncio
import base64
import hashlib
import inspect
import itertools
import json
import random
import re
import sys
from contextlib import closing, suppress

THINKING_SECONDS = 0.002
ID = b"resp_00000000"
MODEL = "gpt-6.1-sol"
SOURCE = inspect.getsource(inspect) + inspect.getsource(asyncio.base_events)
USAGE = {"input_tokens": 100_000, "output_tokens": 500, "total_tokens": 100_500}


def generate_tool_round(rng, index):
    """Return a tool call whose result is source code and whose reasoning is incompressible."""
    start = rng.randrange(len(SOURCE) - 6_000)
    encrypted_content, call_id = base64.b64encode(rng.randbytes(400)).decode(), f"call_{index}"
    output = SOURCE[start : start + rng.randint(200, 5_000)]
    items = [
        {"type": "reasoning", "summary": [], "encrypted_content": encrypted_content},
        {"type": "function_call", "call_id": call_id, "name": "read", "arguments": '{"path": "a.py"}'},
        {"type": "function_call_output", "call_id": call_id, "output": output},
    ]
    return json.dumps(items)[1:-1].encode()


def generate_requests(size_bytes, seed, **fields):
    """Return an iterator of one conversation's bodies, each about `size_bytes` long with a new last round."""
    rng, steps, size = random.Random(seed), [], 3_500
    while size < size_bytes:
        steps.append(generate_tool_round(rng, len(steps)))
        size += len(steps[-1])
    head = json.dumps({**fields, "model": MODEL, "stream": True, "store": False, "input": []})[:-2].encode()
    head += b"".join(earlier + b", " for earlier in steps)
    return (head + generate_tool_round(rng, index) + b"]}" for index in itertools.count(len(steps)))


def build_events(deltas):
    delta_texts = [SOURCE[offset : offset + 5] for offset in range(0, deltas * 5, 5)]
    position = {"item_id": "msg_" + "0" * 48, "output_index": 0, "content_index": 0, "logprobs": []}
    message = {"type": "message", "content": [{"type": "output_text", "text": "".join(delta_texts)}]}
    return [
        {"type": "response.created", "response": {"id": ID.decode(), "model": MODEL}},
        *(
            {"type": "response.output_text.delta", "delta": delta_text, **position}
            for delta_text in delta_texts
        ),
        {"type": "response.output_item.done", "item": message},
        {"type": "response.completed", "response": {"id": ID.decode(), "output": [message], "usage": USAGE}},
    ]


def encode_chunk(event):
    text = f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(text), text)


def encode_frame(payload, *, masked=False):
    """Encode a WebSocket text frame. An all-zero mask is free for the sender and not for the receiver."""
    size = len(payload)
    length_code, width = (size, 0) if size < 126 else (126, 2) if size < 65_536 else (127, 8)
    length = size.to_bytes(width) if width else b""
    return bytes([0x81, length_code | 0x80 * masked]) + length + bytes(4 * masked) + payload


async def serve(port, deltas, gap_seconds):
    chunks = [*map(encode_chunk, build_events(deltas))]
    chunks[-1] += b"0\r\n\r\n"
    frames = [encode_frame(json.dumps(event).encode()) for event in build_events(deltas)]
    count, numbers = json.dumps({"input_tokens": USAGE["input_tokens"]}).encode(), itertools.count()

    async def write_response(writer, parts):
        name = b"resp_%08d" % next(numbers)
        writer.write(parts[0].replace(ID, name))
        # Writing on at once would keep a relay that wakes on this core from passing the first event on.
        await asyncio.sleep(THINKING_SECONDS)
        for part in (*parts[1:-1], parts[-1].replace(ID, name)):
            writer.write(part)
            if gap_seconds:
                await asyncio.sleep(gap_seconds)

    async def serve_websocket(reader, writer, key):
        accept = base64.b64encode(hashlib.sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
        writer.write(b"HTTP/1.1 101 OK\r\nupgrade: websocket\r\nconnection: upgrade\r\n")
        writer.write(b"sec-websocket-accept: %b\r\n\r\n" % accept)
        while (head := await reader.readexactly(2))[0] & 0x0F != 8:
            width = {126: 2, 127: 8}.get(size := head[1] & 0x7F, 0)
            await reader.readexactly(4 + (int.from_bytes(await reader.readexactly(width)) if width else size))
            if head[0] & 0x80:
                await write_response(writer, frames)

    async def handle_connection(reader, writer):
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                if key := re.search(rb"(?i)sec-websocket-key: *(\S+)", head):
                    await serve_websocket(reader, writer, key[1])
                    return
                await reader.readexactly(int(re.search(rb"(?i)content-length: *(\d+)", head)[1]))
                if b"/input_tokens " in head:
                    writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(count), count))
                    continue
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n")
                writer.write(b"transfer-encoding: chunked\r\n\r\n")
                await write_response(writer, chunks)

    await (await asyncio.start_server(handle_connection, "127.0.0.1", port, limit=1 << 23)).serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]) / 1000))
