"""A TCP proxy between one process and one loopback server, whose link can be made to misbehave."""

import re
import socket
import threading
import time
from contextlib import suppress

_COMMIT = re.compile(rb"COMMIT(; BEGIN|\0?\Z)")


class Proxy:
    def __init__(self, server_port):
        self.delay = 0.0
        self.on_lost_answer = None
        """If set, the next COMMIT reaches the server, its answer does not come back, and this is called."""
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._links = set()
        self._refusing = False
        self._flowing = threading.Event()
        self._flowing.set()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self._listener.close()
        self.cut()
        self._flowing.set()

    def cut(self):
        """Both ends learn at once."""
        self._refusing = True
        for link in list(self._links):
            _shut(*link)

    def slow(self):
        self.delay = 0.05

    def stall(self):
        """Nothing passes, and it all arrives late."""
        self._flowing.clear()

    def half_open(self, *, server_knows):
        """One end sees its connections close. The other hears nothing until the link heals."""
        self.stall()
        for client, server in list(self._links):
            _shut(server if server_knows else client)

    def heal(self):
        self.delay, self._refusing = 0.0, False
        self._flowing.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self._server_port)) as server:
            if self._refusing:
                return
            self._links.add(link := (client, server))
            doomed = threading.Event()
            answers = threading.Thread(target=self._pump, args=[server, client, doomed, False], daemon=True)
            answers.start()
            self._pump(client, server, doomed, True)
            answers.join()
            self._links.discard(link)

    def _pump(self, source, sink, doomed, to_server):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if self.delay:
                    time.sleep(self.delay)
                self._flowing.wait()
                if doomed.is_set() and not to_server:
                    break
                if to_server and (report := self.on_lost_answer) and _COMMIT.search(data):
                    self.on_lost_answer = None
                    doomed.set()
                    report()
                sink.sendall(data)
        self._flowing.wait()
        _shut(source, sink)


def _shut(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
