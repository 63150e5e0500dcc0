import json
import subprocess
import sys

import pytest

from outbox.errors import ConfigurationError
from relay.telemetry import configure_logging

PROGRAM = r"""
import logging, sys, sqlalchemy as sa
from opentelemetry.sdk.trace import TracerProvider
from relay.telemetry import configure_logging, enable_tracing

configure_logging(" DEBUG ", json=sys.argv[1] == "json")
enable_tracing()
log = logging.getLogger("relay")
with TracerProvider().get_tracer("web").start_as_current_span("request") as span:
    print(f"{span.get_span_context().trace_id:032x}")
    log.debug("key %s", "\x1b[2J\n2027-01-01 ERROR forged", extra={"order": 7, "level": "forged"})
logging.getLogger("botocore").debug("a payload")
try:
    sa.create_engine("sqlite://").connect().execute(sa.text("SELECT :card FROM gone"), {"card": 4000 + 242})
except Exception:
    logging.getLogger("app").exception("failed", extra={"ratio": float("nan")})
"""


def run(style):
    return subprocess.run([sys.executable, "-c", PROGRAM, style], capture_output=True, text=True, check=True)


def test_json_lines_carry_the_trace_and_no_parameters():
    done = run("json")
    first, second = map(json.loads, done.stderr.splitlines())
    assert (first["level"], first["logger"], first["order"]) == ("debug", "relay", 7)
    assert first["message"] == "key \x1b[2J\n2027-01-01 ERROR forged"
    assert first["trace_id"] == done.stdout.strip()
    assert "no such table: gone" in second["exception"]
    assert "4242" not in second["exception"]
    assert second["ratio"] == "nan"


def test_text_cannot_drive_the_terminal_or_forge_a_record():
    text = run("text").stderr
    assert "key \\x1b[2J\n    2027-01-01 ERROR forged" in text
    assert "\x1b" not in text
    assert "a payload" not in text
    assert "(4242,)" not in text


def test_an_unknown_level_lists_the_known_ones():
    with pytest.raises(ConfigurationError, match="debug, info, warning"):
        configure_logging("loud")


def test_off_means_no_library_and_no_hook_and_a_missing_extra_is_named():
    program = """
import sys, relay, relay.telemetry
from outbox.writing.draft import header_sources
app = relay.Relay("sqlite:///unused.db")
assert not (header_sources or app.middleware or app.sidecars)
assert not {"opentelemetry", "prometheus_client", "starlette", "jinja2"} & sys.modules.keys()
sys.modules["opentelemetry"] = None
relay.telemetry.enable_tracing()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr.strip().endswith("pip install 'sagabox[otel]'")
