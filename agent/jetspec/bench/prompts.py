"""What is sent: the measured prompts, and the fixed requests that warm up and probe."""

import base64
import struct
import zlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import tomli

from jetspec.config.records import Prompt
from jetspec.server.stream import flatten
from jetspec.tuning import digest

ROUND_SIZE = 12
LINE_WORDS = 18
IMAGE_PIXELS = 224

TOOLS: dict[str, Any] = {
    "tools": [
        {
            "type": "function",
            "function": {
                "name": "read_sensor",
                "description": "Read the current value of a sensor in a room.",
                "parameters": {
                    "type": "object",
                    "properties": {
                        "room": {"type": "string"},
                        "sensor": {"type": "string", "enum": ["temperature", "humidity"]},
                    },
                    "required": ["room", "sensor"],
                },
            },
        }
    ],
    "tool_choice": "auto",
}
JSON_FORMAT: dict[str, Any] = {
    "response_format": {
        "type": "json_schema",
        "json_schema": {
            "name": "reading",
            "schema": {
                "type": "object",
                "properties": {"room": {"type": "string"}, "is_warm": {"type": "boolean"}},
                "required": ["room", "is_warm"],
            },
        },
    }
}


def _ask(text: str, kind: str) -> Prompt:
    return Prompt(({"role": "user", "content": text},), kind)


EASY_PROMPTS = tuple(
    _ask(text, "easy")
    for text in (
        "Describe how bread is made, from the field to the table.",
        "Why do leaves change colour in autumn?",
        "Explain how a bicycle's brakes work.",
        "What should I pack for a long walk in the hills?",
        "How do bees make honey?",
        "Tell me what a public library offers besides books.",
    )
)
"""Any sound model answers these without a loop. They are the warm-up."""

TOOL_PROMPTS = (
    _ask("Use the tool to read the temperature in the kitchen.", "tool"),
    _ask("What is the humidity in the cellar right now? Call the tool to find out.", "tool"),
    _ask("Call read_sensor for the temperature of the server room.", "tool"),
    _ask("I need the greenhouse's humidity. Read it with the tool.", "tool"),
    _ask("How warm is the workshop? Use the sensor there, and do not guess.", "tool"),
    _ask("Please fetch the current humidity of the attic with your tool.", "tool"),
)
JSON_PROMPT = _ask("The kitchen is at 28 degrees. Give the room and whether it is warm.", "json")


def name_prompt(prompt: Prompt) -> str:
    return digest(prompt.messages)


def load_built_in() -> tuple[Prompt, ...]:
    text = files("jetspec.bench").joinpath("prompts.toml").read_text(encoding="utf-8")
    return tuple(_ask(entry["text"], entry["kind"]) for entry in tomli.loads(text)["prompt"])


def rank_prompts(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Order prompts: a round's worth that spans their lengths, then the spares."""
    distinct = list({name_prompt(prompt): prompt for prompt in prompts}.values())
    count = len(distinct)
    lengths = [len(flatten(prompt.messages)) for prompt in distinct]
    by_length = sorted(range(count), key=lengths.__getitem__)
    chosen = {by_length[(2 * n + 1) * count // (2 * ROUND_SIZE)] for n in range(ROUND_SIZE)}
    return [distinct[n] for n in sorted(range(count), key=lambda n: n not in chosen)]


def write_long_prompt(words: int) -> Prompt:
    """Return a prompt of about `words` common words, which mostly count as a token each."""
    people = ("driver", "cook", "guard", "nurse", "farmer", "pilot", "teacher")
    things = ("box", "key", "map", "lamp", "coat", "book", "chair", "clock", "bag", "rope", "cup")
    places = ("gate", "shop", "bridge", "school", "station")
    lines = [
        f"Then the {people[n % 7]} took the {things[n % 11]} from the {places[n % 5]} "
        f"and left it at the {places[(n + 1 + n // 5 % 4) % 5]} for the night."
        for n in range(words // LINE_WORDS)
    ]
    return _ask(" ".join(lines) + "\n\nIn your own words, what kind of text is this?", "long")


def write_image_prompt() -> Prompt:
    """Return a question about a PNG that is red above and blue below."""

    def write_chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    side, colours = IMAGE_PIXELS, b"\xd0\x20\x20\x20\x20\xd0"
    rows = b"".join((b"\0" + bit * (side // 8)) * (side // 2) for bit in (b"\x00", b"\xff"))
    header = struct.pack(">IIBBBBB", side, side, 1, 3, 0, 0, 0)  # One bit a pixel, from a palette.
    # Stored, not compressed: the bytes name the prompt, and must not depend on zlib's version.
    chunks = (b"IHDR" + header, b"PLTE" + colours, b"IDAT" + zlib.compress(rows, 0), b"IEND")
    image = base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(map(write_chunk, chunks))).decode()
    content = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}},
        {"type": "text", "text": "Which colours does this picture have, and where?"},
    ]
    return Prompt(({"role": "user", "content": content},), "image")
