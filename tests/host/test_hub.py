"""A hub behind TLS is trusted only by the service's certificates, and its errors are told apart."""

import ssl
import subprocess
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from jetspec.host.models.hub import Hub, HubError

MAKE_CERTIFICATE = """
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=hub
    -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        known = self.path.startswith("/org/head/") and self.headers["Authorization"] == "Bearer t"
        self.send_response(200 if known else 404)
        self.end_headers()
        self.wfile.write(b'{"vocab_size": 7}')


@pytest.fixture
def hub(tmp_path):
    try:
        subprocess.run(MAKE_CERTIFICATE.split(), cwd=tmp_path, check=True, capture_output=True)
    except FileNotFoundError:
        pytest.skip("openssl is not installed")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"https://127.0.0.1:{server.server_port}"
        yield Hub(url, "t", {}, str(tmp_path / "cert.pem"), time.monotonic() + 120)
        server.shutdown()


def test_answers_and_errors_come_back(hub):
    assert hub.read_config("org/head") == {"vocab_size": 7}
    for asker, repo, state, word in (
        (hub, "org/other", "absent", "no such"),
        (replace(hub, authorities=None), "org/head", "unknown", "certificate"),
        (replace(hub, deadline=0), "org/head", "unknown", "in time"),
    ):
        with pytest.raises(HubError, match=word) as raised:
            asker.read_config(repo)
        assert raised.value.state == state
