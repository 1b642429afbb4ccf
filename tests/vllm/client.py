"""An application that keeps a vLLM busy, and times its own requests. It runs inside a box.

    python3 client.py MODEL PROMPTS LOG [SYSTEM COUNT]

PROMPTS is read again for each request. LOG gets a line of JSON for each answer. With the file
SYSTEM as a system prompt, it sends the last prompt and then the first COUNT, and ends.
"""

import itertools
import json
import sys
import time
import urllib.request
from http.client import HTTPException
from pathlib import Path

URL = "http://127.0.0.1:8000/v1/chat/completions"
PAUSE_SECONDS = 0.2
TOKENS, TOKENS_WITH_SYSTEM = 29, 16


def ask(model, prompt, system):
    opening = [{"role": "system", "content": Path(system).read_text()}] if system else []
    body = {
        "model": model,
        "messages": [*opening, {"role": "user", "content": prompt}],
        "temperature": 0,
        "max_tokens": TOKENS_WITH_SYSTEM if system else TOKENS,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(URL, json.dumps(body).encode(), headers)
    began = time.time()
    with urllib.request.urlopen(request, timeout=120) as response:
        chunks = [(time.time(), line) for line in response if line.startswith(b"data: {")]
    tokens = json.loads(chunks[-1][1][6:])["usage"]["completion_tokens"]
    return {"at": began, "tokens": tokens, "seconds": chunks[-1][0] - began}


def main(model, prompts, log, system=None, count=None):
    for number in range(-1, int(count)) if count else itertools.count():
        lines = Path(prompts).read_text().splitlines()
        try:
            answer = ask(model, lines[number % len(lines)], system)
        except (OSError, LookupError, TypeError, ValueError, HTTPException):
            answer = None  # vLLM is being restarted.
        if answer:
            with Path(log).open("a") as file:
                print(json.dumps(answer), file=file)
        time.sleep(PAUSE_SECONDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
