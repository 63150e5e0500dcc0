"""Opening a port."""

import socket

from outbox.errors import ConfigurationError


def listen(host: str, port: int, what: str) -> socket.socket:
    if isinstance(port, bool) or not isinstance(port, int) or not 0 <= port <= 65535:
        raise ConfigurationError(f"The port for {what} must be a number from 0 to 65535; got {port!r:.60}.")
    host = host.strip().strip("[]")
    if not host:  # to a socket that means every interface, which an unset variable must not choose
        raise ConfigurationError(
            f"The host for {what} is empty. Use 127.0.0.1, or 0.0.0.0 for every network."
        )
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise ConfigurationError(
            f"Cannot serve {what} on {host!r:.80}, port {port}: {error}. Pick another port or host."
        ) from None


def origin(listener: socket.socket) -> str:
    """How a browser on this machine reaches it."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
