"""Prompts with made-up camera frames."""

import base64
import json
import random
import struct
import zlib


def write_prompts(count):
    """JSON Lines, with one frame a record."""
    question = {"type": "text", "text": "Describe this picture in detail."}
    frames = ({"type": "image_url", "image_url": {"url": _write_frame(n)}} for n in range(count))
    records = ({"messages": [{"role": "user", "content": [each, question]}]} for each in frames)
    return "\n".join(map(json.dumps, records))


def _write_frame(seed, width=800, height=600):
    """A PNG of 1.4 MB: two colours, under noise that does not compress."""
    chance = random.Random(seed)
    colours = [[chance.randrange(192) for _ in range(3)] * width for _ in range(2)]
    rows = (
        b"\0" + bytes(each + chance.getrandbits(6) for each in colours[2 * row // height])
        for row in range(height)
    )
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(rows), 0), b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return (
        "data:image/png;base64,"
        + base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(framed)).decode()
    )
