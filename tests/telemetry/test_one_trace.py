import json
import subprocess
import sys
from collections import defaultdict

import redis

from outbox import migrate
from relay.brokers import RedisBroker
from tests.support.servers import server_url, unique_name
from tests.telemetry import traced_services


def test_one_trace_runs_from_the_request_through_redis_to_the_compensation(tmp_path):
    broker, prefix, spans = server_url("redis"), unique_name(), tmp_path / "spans.jsonl"
    shop, courier = (f"sqlite:///{tmp_path}/{name}.db" for name in ("shop", "courier"))
    migrate(shop)
    migrate(courier)
    try:
        traced_services.courier(courier, RedisBroker(broker, prefix=prefix)).run(
            until_idle=True
        )  # subscribes
        # In turns, so that the four replies wait together and reach the shop as one batch.
        for role, database in (("web", shop), ("shop", shop), ("courier", courier), ("shop", shop)):
            arguments = [role, database, broker, prefix, spans]
            subprocess.run([sys.executable, traced_services.__file__, *arguments], check=True, timeout=120)
    finally:
        with redis.Redis.from_url(broker) as client:
            for key in client.scan_iter(f"{prefix}*"):
                client.delete(key)

    traces = defaultdict(dict)
    for span in map(json.loads, spans.read_text().splitlines()):
        traces[span["context"]["trace_id"]][span["name"]] = span
    requests = [trace for trace in traces.values() if "request" in trace]
    assert len(requests) == 4
    for trace in requests:
        assert trace.keys() >= {
            "create order.placed",
            "send order.placed",
            "process order.placed",
            "step checkout.reserve",
            "step checkout.authorize",
            "send courier.book",
            "process courier.book",
            "undo checkout.authorize",
            "undo checkout.reserve",
        }
        assert trace["process order.placed"]["attributes"]["messaging.system"] == "redis"
        order = trace["create order.placed"]["attributes"]["sagabox.message.key"]
        assert trace["undo checkout.reserve"]["attributes"]["sagabox.saga.id"] == order
