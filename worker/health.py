"""`/healthz` and `/readyz`, served from a thread so that they answer during a long engine build."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from headrace.schemas.errors import HeadraceError, ServiceError


@dataclass
class Health:
    #: "starting", "serving" or "draining".
    state: str = "starting"
    #: Why the worker is about to exit.
    fault: str | None = None


@contextmanager
def serve_health(address: str, health: Health) -> Iterator[int]:
    """Yields the port."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            passes = {"/healthz": not health.fault, "/readyz": not health.fault and health.state == "serving"}
            if (path := self.path.partition("?")[0]) not in passes:
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            self.send_response(HTTPStatus.OK if passes[path] else HTTPStatus.SERVICE_UNAVAILABLE)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(f"{health.fault or health.state}\n".encode())

        def log_message(self, format: str, *args: object) -> None:
            """Probes come every few seconds."""

    host, colon, port = address.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 1 << 16):
        raise ServiceError(f'--http takes HOST:PORT, such as 127.0.0.1:8080, not "{address}"')
    try:
        server = ThreadingHTTPServer((host, int(port)), Handler)
    except OSError as error:
        raise HeadraceError(f"can't listen on {address}: {error.strerror}") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="health", daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
