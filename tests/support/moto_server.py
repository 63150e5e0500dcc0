"""moto on a loopback port, with its FIFO redelivery corrected: `python moto_server.py PORT`.

When several messages of a group time out together, moto hands out the last one first. SQS documents
that a group always comes in order, and the tests of a takeover depend on that.
"""

import sys
import threading
import time

from moto.server import main
from moto.sqs.models import SQSBackend

lock = threading.RLock()
receive = SQSBackend.receive_message


def receive_in_order(backend, queue_name, count, wait, *arguments, **options):
    deadline = time.monotonic() + wait
    while True:
        with lock:
            pending = backend.get_queue(queue_name).pending_messages
            soon = (time.time() + 0.5) * 1000  # so that none times out in the middle of the call
            for message in [each for each in pending if each.visible_at < soon]:
                message.visible_at = 0
                pending.remove(message)
            messages = receive(backend, queue_name, count, 0, *arguments, **options)
        if messages or time.monotonic() > deadline:
            return messages
        time.sleep(0.05)


def locked(method):
    def call(*arguments, **options):
        with lock:
            return method(*arguments, **options)

    return call


if __name__ == "__main__":
    SQSBackend.receive_message = receive_in_order
    for name in ("send_message", "delete_message", "change_message_visibility"):
        setattr(SQSBackend, name, locked(getattr(SQSBackend, name)))
    main(["-H", "127.0.0.1", "-p", sys.argv[1]])
