"""The port that Prometheus scrapes and an orchestrator probes."""

import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Self

from prometheus_client import REGISTRY, CollectorRegistry
from prometheus_client.exposition import choose_encoder

from relay.app import Relay
from relay.telemetry.health import Health, refuse_running
from relay.telemetry.listening import listen, origin
from relay.telemetry.metrics import DatabaseMetrics, RelayMetrics


def serve_metrics(app: Relay, *, port: int = 9464, host: str = "127.0.0.1") -> "MetricsServer":
    """Serve /metrics, /livez and /readyz from now until `close()`. Call it before the relay starts."""
    refuse_running(app, "metrics")
    return MetricsServer(app, listen(host, port, "metrics"))


class MetricsServer(ThreadingTCPServer):
    """On threads of its own, so that it can tell when the relay's event loop is blocked."""

    daemon_threads = True

    def __init__(self, app: Relay, listener: socket.socket) -> None:
        super().__init__(listener.getsockname(), _Request, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.url = origin(listener)
        self.health = Health(app)
        self._relay_metrics = RelayMetrics(app)
        self.registry = CollectorRegistry()
        for collector in (self._relay_metrics, DatabaseMetrics(app), REGISTRY):
            self.registry.register(collector)
        threading.Thread(target=self.serve_forever, args=(0.1,), name="relay metrics", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()
        self.health.close()
        self._relay_metrics.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Request(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0].rstrip("/")
        status, content_type = 200, "text/plain; charset=utf-8"
        if path == "/metrics":
            encode, content_type = choose_encoder(self.headers.get("Accept", ""))
            body = encode(self.server.registry)
        elif path in ("/livez", "/readyz"):
            verdict = self.server.health.live() if path == "/livez" else self.server.health.ready()
            status, body = 200 if verdict else 503, f"{verdict.detail}\n".encode()
        else:
            status, body = 404, b"Try /metrics, /livez or /readyz.\n"
        with suppress(ConnectionError):  # the probe gave up
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds."""
