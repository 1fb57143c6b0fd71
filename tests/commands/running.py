"""Runs the commands in this process, which is many times quicker than starting one."""

import json
from pathlib import Path

from click.testing import CliRunner

from tests.support import objects
from tests.support.usher import clean_environment
from webhook.cli.main import usher as command

# Markup of rich, HTML and XML; an escape sequence; a bell; a C1 control; a change of direction; a new line.
HOSTILE = "[red]<b>&]]>\x1b[2J\x07\x9b\u202e\n"
SHOWN = r"[red]<b>&]]>\x1b[2J\x07\x9b\u202e\n"


def usher(*arguments, stdin=None, status=0, color=False, **environment):
    """A traceback fails the test. `status=None` takes any."""
    environment = clean_environment(
        **{"NO_COLOR": None, "TERM": "xterm", "KUBERNETES_SERVICE_HOST": None} | environment
    )
    result = CliRunner(env=environment).invoke(
        command, list(map(str, arguments)), stdin, catch_exceptions=False, color=color, prog_name="usher"
    )
    assert status in (None, result.exit_code), result.output
    return result


def write(name, *documents):
    """Text as it is, and objects as JSON."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n---\n".join(each if isinstance(each, str) else json.dumps(each) for each in documents))
    return name


def policy_file(*rules, **top):
    return write("policy.yaml", {"virtualNodes": {"zun": {}}, "rules": rules, **top})


def team_policy(*rules, name="team", **metadata):
    return objects.team_policy(name, *rules, metadata={"name": name, **metadata})


def is_inert(text):
    return text.replace("\n", "").isprintable()
