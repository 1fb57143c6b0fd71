"""Which errors of the event loop reach the log."""

from types import SimpleNamespace

import pytest

from webhook.runtime.listener import ignore_broken_connections

OPEN, CLOSED = SimpleNamespace(is_closing=lambda: False), SimpleNamespace(is_closing=lambda: True)


@pytest.mark.parametrize(
    ("context", "is_logged"),
    [
        ({"exception": ConnectionResetError(), "transport": OPEN}, False),
        ({"exception": RuntimeError(), "transport": CLOSED}, False),
        ({"exception": RuntimeError(), "transport": OPEN}, True),
        ({"exception": KeyError(), "transport": CLOSED}, True),
        ({"exception": OSError()}, True),
    ],
)
def test_only_a_broken_connection_is_left_out(context, is_logged):
    logged = []
    ignore_broken_connections(SimpleNamespace(default_exception_handler=logged.append), context)
    assert bool(logged) == is_logged
