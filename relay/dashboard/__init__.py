"""The operator's web page. It reads and acts only through `relay.operations`."""

from relay.extras import needing

with needing("dashboard", "The dashboard"):
    from relay.dashboard.app import Dashboard
    from relay.dashboard.server import running, serve

__all__ = ["Dashboard", "running", "serve"]
