"""A model hub on loopback, with the routes and error codes of Hugging Face's."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" * 6 + "c0de"
TARGET = {
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
HEAD = {**TARGET, "num_hidden_layers": 1, "draft_vocab_size": 32000}
WEIGHTS = {"model.safetensors": b"w" * 4096}


def write_model(folder, config=HEAD, files=WEIGHTS):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in {"config.json": json.dumps(config).encode(), **files}.items():
        (folder / name).write_bytes(data)
    return folder


def write_cached(cache, repo, config=HEAD, files=WEIGHTS):
    """Lay a model out as the hub's library does in `cache`, which is $HF_HOME/hub."""
    folder = Path(cache) / f"models--{repo.replace('/', '--')}"
    (folder / "refs").mkdir(parents=True, exist_ok=True)
    (folder / "refs/main").write_text(COMMIT)
    return write_model(folder / "snapshots" / COMMIT, config, files)


@dataclass
class FakeHub:
    url: str = ""
    repos: dict = field(default_factory=dict)
    tokens: dict = field(default_factory=dict)
    """The token that each gated repository needs."""

    requests: list = field(default_factory=list)
    """(method, path, Authorization header)."""

    status: int | None = None
    """Answer everything with this."""

    redirect: str | None = None
    """Send requests for files to this origin."""

    stall: str | None = None
    """Send half of any file whose name ends so, and the rest only once this is None."""

    closing: threading.Event = field(default_factory=threading.Event)

    def add(self, repo, config=HEAD, files=WEIGHTS, token=None):
        self.repos[repo] = {"config.json": json.dumps(config).encode(), **files}
        self.tokens[repo] = token


@contextmanager
def run_hub(port=0):
    hub = FakeHub()
    server = ThreadingHTTPServer(("127.0.0.1", port), _Handler)
    server.hub = hub
    hub.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.closing.set()
        server.shutdown()
        server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, authorization = self.server.hub, self.headers.get("Authorization")
        hub.requests.append((self.command, self.path, authorization))
        route = r"/(api/models/)?([^/]+/[^/]+)(?:/(resolve|revision|tree)/[^/]+/?(.*))?"
        match = re.fullmatch(route, unquote(urlsplit(self.path).path))
        if hub.status or not match:
            return self._send(hub.status or 404)
        if authorization == "Bearer hf_lapsed":
            return self._send(401)
        api, repo, verb, name = match.groups()
        if repo not in hub.repos:
            return self._send(404 if authorization else 401, {"X-Error-Code": "RepoNotFound"})
        files = hub.repos[repo]
        if api:
            return self._send(200, body=json.dumps(_list(repo, files, verb)).encode())
        if hub.tokens[repo] and authorization != f"Bearer {hub.tokens[repo]}":
            return self._send(403 if authorization else 401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound"})
        if hub.redirect:
            return self._send(302, {"Location": hub.redirect + self.path})
        headers = {"ETag": f'"{_hash(files[name])}"', "X-Repo-Commit": COMMIT}
        return self._send(200, headers, files[name], hub.stall and name.endswith(hub.stall))

    do_HEAD = do_GET

    def _send(self, status, headers=(), body=b"", stall=False):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "GET":
            return
        hub, half = self.server.hub, len(body) // 2
        with suppress(ConnectionError):
            self.wfile.write(body[:half])
            while stall and hub.stall:
                if hub.closing.wait(0.05):
                    return
            self.wfile.write(body[half:])

    def log_message(self, *_):
        pass


def _hash(data):
    return hashlib.sha256(data).hexdigest()[:40]


def _list(repo, files, verb):
    if verb == "tree":
        return [
            {"type": "file", "path": name, "size": len(data), "oid": _hash(data)}
            for name, data in files.items()
        ]
    siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
    return {"id": repo, "sha": COMMIT, "siblings": siblings}
