"""Usher with a library's usual way in place of one shortcut. `without_shortcut.py SHORTCUT serve ...`."""

import logging
import sys
from types import SimpleNamespace
from unittest.mock import patch

from aiohttp import web

from webhook.cli.main import main
from webhook.server import handler, record


def usual_response(body):
    return web.Response(body=body, content_type="application/json")


def usual_log_line(level, message, facts):
    facts["object"] = facts.pop("name")  # A LogRecord has a `name` of its own.
    record.log.log(getattr(logging, level.upper()), message, extra=facts)


REPLACEMENTS = {
    "response": patch.object(handler, "QuickResponse", usual_response),
    "log": patch.object(record, "logs", SimpleNamespace(write=usual_log_line)),
}

with REPLACEMENTS[sys.argv.pop(1)]:
    main()
