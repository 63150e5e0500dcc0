"""The operator's web page. It reads and acts only through `relay.operations`."""

from outbox.errors import ConfigurationError

try:
    from relay.dashboard.app import Dashboard
    from relay.dashboard.server import running, serve
except ModuleNotFoundError as error:
    raise ConfigurationError(
        f"The dashboard needs the module {error.name!r}. Run: pip install 'sagabox[dashboard]'"
    ) from error

__all__ = ["Dashboard", "running", "serve"]
