"""The `usher` command. A subcommand is imported only when it runs, which keeps the start quick."""

import importlib
import io
import sys
from typing import Any

import click

from webhook import __version__
from webhook.cli.terminal import FINDING, UNUSABLE, fail
from webhook.cluster.errors import ClusterError
from webhook.policy.mistakes import InvalidError

# Each is the function of that name in webhook.cli.<name>. The order is that of --help.
_COMMANDS = ("serve", "control", "check", "mutate")


class _Usher(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"webhook.cli.{cmd_name}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InvalidError as error:
            fail(FINDING, *str(error).splitlines())
        except ClusterError as error:
            fail(UNUSABLE, str(error))


@click.group(cls=_Usher, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="usher %(version)s")
def usher() -> None:
    """Decides where Kubernetes pods run, from one policy file.

    Exit status: 0 fine; 1 a finding, such as a denied pod or an invalid policy; 2 wrong usage or
    unreadable input.
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Manifests are UTF-8, whatever the locale.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    usher(prog_name="usher")
