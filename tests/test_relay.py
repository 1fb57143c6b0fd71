"""The relay breaks links in the ways that other tests rely on."""

import socket

import pytest

from tests.support.relay import Relay
from tests.support.waiting import eventually


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.settimeout(60)
        yield listening


@pytest.fixture
def relay(server):
    port = server.getsockname()[1]
    with Relay(lambda: port) as relay:
        yield relay


def call(relay):
    return socket.create_connection(("127.0.0.1", relay.port), 60)


def is_silent(connection):
    """Whether neither bytes nor a close arrive."""
    connection.settimeout(0.2)
    try:
        connection.recv(1)
    except TimeoutError:
        return True
    finally:
        connection.settimeout(60)
    return False


def carries(near, far):
    near.sendall(b"?")
    far.sendall(b"!")
    return (far.recv(1), near.recv(1)) == (b"?", b"!")


def test_a_dead_connection_stays_silent_and_open_while_new_ones_work(server, relay):
    with call(relay) as near, server.accept()[0] as far:
        assert carries(near, far)
        relay.die()
        with call(relay) as new, server.accept()[0] as new_far:
            assert carries(new, new_far)
        relay.mend()
        far.sendall(b"lost")
        far.close()
        assert is_silent(near)
    eventually(lambda: relay.connections.total() == 0)


def test_new_connections_hang_until_it_is_mended(server, relay):
    relay.die(new_connections_hang=True)
    with call(relay) as hanging:
        hanging.sendall(b"lost")
        assert is_silent(hanging)
        relay.mend()
        with call(relay) as near, server.accept()[0] as far:
            assert carries(near, far)


def test_a_stall_loses_nothing_and_a_cut_closes(server, relay):
    with call(relay) as near, server.accept()[0] as far:
        relay.stall()
        near.sendall(b"late")
        assert is_silent(far)
        relay.mend()
        assert far.recv(4) == b"late"
        relay.cut()
        with call(relay) as new:
            assert near.recv(1) == far.recv(1) == new.recv(1) == b""
