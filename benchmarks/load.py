"""The load generator. It sends prepared bytes and only frames the answers, to cost less than any server."""

import base64
import contextlib
import gc
import itertools
import json
import re
import select
import socket
import ssl
import statistics
import time
from typing import NamedTuple

import jsonpatch

from benchmarks.processes import cpu_seconds
from benchmarks.samples import compact

CONNECTIONS = 16
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


class Round(NamedTuple):
    cpu: float  # seconds a review, of all the server's threads, in user and kernel mode
    own_cpu: float  # the same of the generator
    latencies: list[float]


class Connection:
    def __init__(self, server):
        plain = socket.create_connection(("127.0.0.1", server.port), timeout=30)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        plain.settimeout(None)  # A time-out would cost a system call for each read and write.
        context = ssl.create_default_context(cafile=server.ca_file)
        self.socket = context.wrap_socket(plain, server_hostname="127.0.0.1")
        self.sent = 0.0

    def send(self, request):
        self.sent = time.perf_counter()
        self.socket.sendall(request)

    def receive(self):
        head, _, body = self.socket.recv(65536).partition(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), (head, body)
        length = int(_LENGTH.search(head)[1])
        while len(body) < length:
            more = self.socket.recv(65536)
            assert more, "the server hung up"
            body += more
        return body

    def close(self):
        self.socket.close()


class Load:
    """Reviews for one server, sent in turn. Each connection sends its next when it has its answer."""

    def __init__(self, server, *reviews):
        self.server = server
        path = getattr(server, "path", "/mutate")
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n".encode()
        bodies = map(compact, reviews)
        self._requests = itertools.cycle(
            [b"%bContent-Length: %d\r\n\r\n%b" % (head, len(b), b) for b in bodies]
        )

    def ask(self):
        with contextlib.closing(Connection(self.server)) as connection:
            connection.send(next(self._requests))
            return json.loads(connection.receive())["response"]

    def run(self, seconds, connections=CONNECTIONS):
        end = time.perf_counter() + seconds
        return self.run_while(lambda: time.perf_counter() < end, connections)

    def run_while(self, goes_on, connections, pause=0):
        with contextlib.ExitStack() as stack:
            opened = [
                stack.enter_context(contextlib.closing(Connection(self.server))) for _ in range(connections)
            ]
            for connection in opened:  # The first answer comes behind TLS session tickets.
                connection.send(next(self._requests))
                connection.receive()
            gc.disable()
            stack.callback(gc.enable)
            cpu, own_cpu = cpu_seconds(self.server.process), time.thread_time()
            latencies = self._exchange(opened, goes_on, pause)
            cpu, own_cpu = cpu_seconds(self.server.process) - cpu, time.thread_time() - own_cpu
        return Round(cpu / len(latencies), own_cpu / len(latencies), latencies)

    def _exchange(self, connections, goes_on, pause):
        waiting = {each.socket.fileno(): each for each in connections}
        poller, latencies = select.poll(), []
        for number, connection in waiting.items():
            poller.register(number, select.POLLIN)
            connection.send(next(self._requests))
        while waiting:
            ready = poller.poll(30_000)
            assert ready, "no answer in 30 s"
            for number, _ in ready:
                connection = waiting[number]
                assert b'"patch"' in connection.receive()
                latencies.append(time.perf_counter() - connection.sent)
                if pause:
                    time.sleep(pause)
                if goes_on():
                    connection.send(next(self._requests))
                else:
                    poller.unregister(number)
                    del waiting[number]
        return latencies


def interleaved(loads, rounds, seconds, connections=CONNECTIONS):
    """The rounds of each load, by its name. They take turns, so that a slow spell falls on all alike."""
    for load in loads.values():
        load.run(0.3, connections)
    results = {name: [] for name in loads}
    for _ in range(rounds):
        for name, load in loads.items():
            results[name].append(load.run(seconds, connections))
    return results


def cpu(rounds):
    return statistics.median(each.cpu for each in rounds)


def cpu_ratio(rounds, others):
    """Of neighbouring rounds, which met the same machine."""
    return statistics.median(one.cpu / other.cpu for one, other in zip(rounds, others, strict=True))


def percentile(rounds, percent):
    latencies = sorted(latency for each in rounds for latency in each.latencies)
    return latencies[len(latencies) * percent // 100]


def admitted(server, review):
    """The pod as the server's answer leaves it, or None if it is denied; and the answer."""
    answer = Load(server, review).ask()
    assert answer["uid"] == review["request"]["uid"]
    patch = json.loads(base64.b64decode(answer["patch"])) if answer.get("patch") else []
    return jsonpatch.apply_patch(review["request"]["object"], patch) if answer["allowed"] else None, answer
