"""Saves what a real vLLM in a box says, as tests/recordings/VERSION."""

import json
from itertools import groupby

from tests.harness.tiers import REPO

URL = "http://127.0.0.1:8000"
QUESTION = "Repeat this twice: The belt sensor reported a jam in hall four this morning."
TOKENS = 12


class Recorder:
    def __init__(self, box, version, model, installed_in):
        self._box, self._model, self._installed_in = box, model, installed_in
        self._folder = REPO / "tests/recordings" / version
        self._folder.mkdir(exist_ok=True)

    def save_server(self, name):
        """One streamed answer, and the metrics that follow it."""
        body = {
            "model": self._model,
            "messages": [{"role": "user", "content": QUESTION}],
            "max_tokens": TOKENS,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        chat = ("--json", json.dumps(body), f"{URL}/v1/chat/completions")
        self._save(f"chat-stream-{name}.sse", self._box.run("curl", "--silent", *chat).stdout)
        self._save(f"metrics-{name}.prom", self._box.fetch(f"{URL}/metrics"))
        self._save("models.json", self._box.fetch(f"{URL}/v1/models"))

    def save_start(self, name, text):
        """The log of the first start that printed `text`."""
        lines = self._box.run("journalctl", "--output=json", "--all", "_SYSTEMD_UNIT=vllm.service")
        entries = map(json.loads, lines.stdout.splitlines())
        logs = (
            "".join(f"{each['MESSAGE']}\n" for each in start)
            for _, start in groupby(entries, lambda each: each.get("_SYSTEMD_INVOCATION_ID"))
        )
        self._save(f"start-{name}.log", next(log for log in logs if text in log))

    def _save(self, name, text):
        """With neutral paths in place of this machine's."""
        python = (self._installed_in / "venv/bin/python").resolve().parents[1]
        text = text.replace(str(self._installed_in), "/opt/vllm").replace(str(python), "/usr")
        (self._folder / name).write_text(text)
