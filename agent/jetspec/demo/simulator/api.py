"""The HTTP routes."""

import json
import select
import socket
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any

from jetspec.demo.simulator import replies
from jetspec.demo.simulator.engine import Decoder
from jetspec.demo.simulator.request import RequestError, plan_completion


class Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, engine: Decoder) -> None:
        self.engine = engine
        flags = engine.launch.flags
        self.address_family = socket.AF_INET6 if ":" in flags.host else socket.AF_INET
        super().__init__((flags.host, flags.port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server
    _streaming, _kept_alive = False, 0.0

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, so that a pipe that nobody reads does not fill up."""

    def send_response(self, code: int, message: str | None = None) -> None:
        route = getattr(self, "path", "").partition("?")[0]
        if route.startswith("/v1"):
            self.server.engine.count_response(route, self.command, code)
        super().send_response(code, message)

    def do_GET(self) -> None:
        engine = self.server.engine
        route = self._admit()
        if route == "/health":
            self._send(200, "", "text/plain")
        elif route == "/version":
            self._send_json(200, {"version": engine.profiles.current.version})
        elif route == "/is_paused" and engine.find_fault("paused"):
            self._send_json(200, {"is_paused": True})
        elif route == "/metrics" and engine.find_fault("metrics_error"):
            self._send(500, "Internal Server Error", "text/plain")
        elif route == "/metrics":
            self._send(200, engine.render_metrics(), "text/plain; version=0.0.4; charset=utf-8")
        elif route == "/v1/models":
            self._send_json(200, replies.list_models(engine.launch.flags))
        elif route is not None:
            self._send_json(404, {"detail": "Not Found"})

    def do_POST(self) -> None:
        payload = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        route = self._admit()
        admissions = self.server.engine.admissions
        if route not in ("/v1/chat/completions", "/v1/completions"):
            if route is not None:
                self._send_json(404, {"detail": "Not Found"})
        elif admissions.acquire(blocking=False):
            with ExitStack() as self._admission:
                self._admission.callback(admissions.release)
                self._complete(payload, chat="chat" in route)
        else:
            self._send_json(503, replies.describe_error("The request queue is full.", 503))

    def _admit(self) -> str | None:
        """Return the route, or answer 401 and return None if the API key is wrong."""
        self.server.engine.profiles.refresh()
        route = self.path.partition("?")[0]
        keys = [f"Bearer {key}" for key in self.server.engine.launch.flags.api_keys]
        if keys and route.startswith("/v1") and self.headers.get("Authorization") not in keys:
            self._send_json(401, {"error": "Unauthorized"})
            return None
        return route

    def _complete(self, payload: bytes, chat: bool) -> None:
        engine = self.server.engine
        try:
            body = json.loads(payload)
            if path := engine.profiles.current.requests_file:
                with Path(path).open("a") as file:
                    print(json.dumps(body), file=file)
            completion = plan_completion(body, chat, engine)
        except RequestError as error:
            self._send_json(error.status, replies.describe_error(str(error), error.status))
            return
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            self._send_json(400, replies.describe_error(f"Malformed request: {error!r}", 400))
            return
        steps = engine.generate(
            completion.prompt, completion.answer, completion.cached, self._is_gone
        )
        reason = "abort"
        try:
            with closing(steps):
                if body.get("stream"):
                    options = body.get("stream_options") or {}
                    self._stream(replies.stream_reply(completion, steps, options))
                elif any(self._is_gone() for _ in steps):
                    raise ConnectionAbortedError
            reason = "length" if completion.finish_reason == "length" else "stop"
        finally:
            # Counted before the reply ends, so that a client never sees stale counters.
            engine.count_finished(reason)
            self._admission.close()
        if body.get("stream"):
            self.wfile.write(_frame("[DONE]") + b"0\r\n\r\n")
        else:
            self._send_json(200, replies.build_reply(completion))

    def _is_gone(self) -> bool:
        interval = self.server.engine.launch.flags.keep_alive_seconds
        if interval and self._streaming and time.monotonic() - self._kept_alive > interval:
            self._kept_alive = time.monotonic()
            self.wfile.write(b"e\r\n: keep-alive\n\n\r\n")
        readable, _, _ = select.select([self.connection], [], [], 0)
        return bool(readable) and not self.connection.recv(1, socket.MSG_PEEK)

    def _stream(self, chunks: Iterable[replies.Json]) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream; charset=utf-8")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self._streaming = True
        for chunk in chunks:
            self.wfile.write(_frame(json.dumps(chunk, separators=(",", ":"))))

    def _send_json(self, status: int, body: replies.Json) -> None:
        self._send(status, json.dumps(body, separators=(",", ":")), "application/json")

    def _send(self, status: int, text: str, content_type: str) -> None:
        data = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


def _frame(data: str) -> bytes:
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)
