"""The server for probes and metrics. It has threads of its own, so that it answers during a long engine build."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from headrace.schemas.errors import HeadraceError, ServiceError

_PATHS = ("/healthz", "/readyz", "/metrics")


def listen(address: str) -> socket.socket:
    host, colon, port = address.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 1 << 16):
        raise ServiceError(f'--http takes HOST:PORT, such as 127.0.0.1:8080, not "{address}"')
    try:
        return socket.create_server((host, int(port)))
    except OSError as error:
        raise HeadraceError(f"can't listen on {address}: {error.strerror}") from None


@contextmanager
def serve_http(listener: socket.socket, answer: Callable[[str], tuple[HTTPStatus, bytes]]) -> Iterator[int]:
    """Yields the port, and closes the listener at the end."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def handle(self) -> None:
            # A prober that has given up would put a traceback in the log.
            with suppress(ConnectionError):
                super().handle()

        def do_GET(self) -> None:
            if (path := self.path.partition("?")[0]) not in _PATHS:
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            status, body = answer(path)
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Probes come every few seconds."""

    with ThreadingHTTPServer(listener.getsockname(), Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, args=(0.1,), name="health", daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.shutdown()
