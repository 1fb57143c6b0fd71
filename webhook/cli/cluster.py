"""Reaching a cluster by kubectl's conventions. Cheap to import, for commands that also run offline."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import click

from webhook.cli.inputs import F, policy_option
from webhook.cli.terminal import say

if TYPE_CHECKING:
    from webhook.cluster.client import Client

T = TypeVar("T")

_kubeconfig_option = click.option(
    "--kubeconfig", type=click.Path(), metavar="FILE", help="[default: $KUBECONFIG, or ~/.kube/config]"
)
_context_option = click.option("--context", metavar="NAME", help="[default: the current context]")

installed_policy_option = policy_option("the installed policy")


def cluster_options(command: F) -> F:
    """They arrive as `kubeconfig` and `context`."""
    return _kubeconfig_option(_context_option(command))


def with_cluster(kubeconfig: str | None, context: str | None, work: Callable[["Client"], Awaitable[T]]) -> T:
    """Names the context on stderr and runs `work`. A ClusterError ends the command with one line."""
    import asyncio

    from webhook.cluster.client import connect

    async def run() -> T:
        async with await connect(kubeconfig, context) as client:
            say(f"Context: {client.context} ({client.server})")
            return await work(client)

    return asyncio.run(run())
