"""`usher audit`."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import click

from webhook.cli.cluster import cluster_options, installed_policy_option, with_cluster
from webhook.cli.inputs import output_option, read_policy, valid_namespace
from webhook.cli.terminal import FINDING, say, show, show_json, styled
from webhook.cluster.client import Client
from webhook.reports.audit import Audit, Finding, audit_cluster
from webhook.reports.commands import Commands
from webhook.scheduling.names import Json
from webhook.scheduling.text import counted

_WITHOUT_A_COMMAND = {
    "denied": "Change the workload or the rule first: a pod that is replaced now will not come back.",
    "outdated": "Delete the pod and create it again from its manifest.",
}


@click.command()
@installed_policy_option
@click.option(
    "-n", "--namespace", metavar="NAME", callback=valid_namespace, help="Only this one.  [default: all]"
)
@output_option("text", "json")
@cluster_options
def audit(
    policy_file: str | None, namespace: str | None, output: str, kubeconfig: str | None, context: str | None
) -> None:
    """List what runs otherwise than the policy would place it.

    Finds pods that slipped past or that an earlier policy placed, and DaemonSets on a virtual node.
    It prints the command that mends each workload, and changes nothing.

    \b
      usher audit
      usher audit -p new-policy.yaml -n shop -o json
    """
    given = read_policy(policy_file) if policy_file is not None else None
    commands = Commands.for_cluster(kubeconfig, context)

    async def run(client: Client) -> Audit:
        with _progress_bar() as on_progress:
            return await audit_cluster(client, given, namespace, commands, on_progress)

    report = with_cluster(kubeconfig, context, run)
    for note in report.notes:
        say(f"Note: {note}", "yellow")
    if output == "json":
        policy = {"hash": report.policy.hash, "mode": report.policy.mode}
        judged = {"pods": report.pods, "daemonSets": report.daemon_sets}
        show_json({"policy": policy, "judged": judged, "findings": [*map(_as_json, report.findings)]})
    else:
        for finding in report.findings:
            _show(finding, report.policy.mode == "Enforce")
        total = counted(len(report.findings), "finding") if report.findings else "No findings"
        among = f" among {counted(report.pods, 'pod')} and {counted(report.daemon_sets, 'DaemonSet')}."
        show(styled(total, "red" if report.findings else "green", bold=True), among)
        if given and report.findings:
            show("Install the policy before you run a command above.")
    if report.findings:
        sys.exit(FINDING)


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[int, int | None], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    console = Console(stderr=True)
    with Progress("Pods", BarColumn(), MofNCompleteColumn(), console=console, transient=True) as progress:
        task = progress.add_task("", total=None)
        yield lambda read, total: progress.update(task, completed=read, total=total)


def _as_json(finding: Finding) -> Json:
    namespace, kind, name, _ = finding.workload
    return {
        "id": finding.id,
        "namespace": namespace,
        "kind": kind,
        "name": name,
        "message": finding.message,
        "rules": finding.rules,
        "pods": finding.pods,
        "misplacedPods": finding.misplaced,
        "command": finding.command,
    }


def _show(finding: Finding, is_enforced: bool) -> None:
    namespace, kind, name, _ = finding.workload
    show(styled(f"[{finding.id}] ", "red"), styled(f"{kind.lower()}/{name} in {namespace}", bold=True))
    subject = f"{counted(len(finding.pods), 'pod')} " if finding.pods else ""
    rules = f" (by {', '.join(finding.rules)})" if finding.rules else ""
    show(styled(f"  {subject}{finding.message}{rules}"))
    if finding.misplaced:
        show(styled(f"  {counted(len(finding.misplaced), 'pod')} on a node that this rules out", "yellow"))
    if finding.command:
        show(styled(f"  $ {finding.command}", "cyan"))
    elif is_enforced and (advice := _WITHOUT_A_COMMAND.get(finding.id)):
        show(f"  {advice}")
    show()
