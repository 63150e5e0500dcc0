"""Logs, metrics, health checks and traces. Each library is imported only when its feature is asked for."""

from typing import TYPE_CHECKING, Any

from relay.extras import optional
from relay.telemetry.health import Health
from relay.telemetry.logs import JsonFormatter, configure_logging

if TYPE_CHECKING:
    from relay.telemetry.metrics import DatabaseMetrics, RelayMetrics
    from relay.telemetry.server import serve_metrics
    from relay.telemetry.tracing import disable_tracing, enable_tracing

__all__ = [
    "DatabaseMetrics",
    "Health",
    "JsonFormatter",
    "RelayMetrics",
    "configure_logging",
    "disable_tracing",
    "enable_tracing",
    "serve_metrics",
]

# Name: its module and its extra.
_OPTIONAL = {
    "DatabaseMetrics": ("metrics", "prometheus"),
    "RelayMetrics": ("metrics", "prometheus"),
    "serve_metrics": ("server", "prometheus"),
    "disable_tracing": ("tracing", "otel"),
    "enable_tracing": ("tracing", "otel"),
}


def __getattr__(name: str) -> Any:
    if name not in _OPTIONAL:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, extra = _OPTIONAL[name]
    return optional(f"{__name__}.{module}", name, extra)
