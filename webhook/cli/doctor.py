"""`usher doctor`."""

import sys

import click

from webhook.cli.cluster import cluster_options, installed_policy_option, with_cluster
from webhook.cli.inputs import output_option, read_policy, valid_namespace
from webhook.cli.terminal import FINDING, UNUSABLE, say, show, show_json, styled
from webhook.common.text import counted
from webhook.operations.commands import Commands
from webhook.operations.doctor.diagnosis import Diagnosis
from webhook.operations.doctor.examination import examine
from webhook.operations.doctor.findings import DoctorFinding


@click.command()
@installed_policy_option
@click.option(
    "-n",
    "--namespace",
    metavar="NAME",
    callback=valid_namespace,
    help="Where to try the dry-run pod.  [default: one that the registration covers]",
)
@output_option("text", "json")
@cluster_options
def doctor(
    policy_file: str | None, namespace: str | None, output: str, kubeconfig: str | None, context: str | None
) -> None:
    """Check the installation and the nodes, and say what to do.

    It changes nothing. With no finding but a check that could not run, the exit status is 2.

    \b
      usher doctor
      usher doctor --context staging -p new-policy.yaml -o json
    """
    given = read_policy(policy_file) if policy_file is not None else None
    commands = Commands.for_cluster(kubeconfig, context)
    diagnosis = with_cluster(kubeconfig, context, lambda client: examine(client, given, namespace, commands))
    for check, reason in diagnosis.skipped:
        say(f"Not checked: {check}: {reason}", "yellow")
    if diagnosis.not_judged:
        say(f"Not judged: {', '.join(diagnosis.not_judged)}", "yellow")
    if output == "json":
        show_json(
            {
                "findings": [finding._asdict() for finding in diagnosis.findings],
                "notes": [note._asdict() for note in diagnosis.notes],
                "skipped": [skipped._asdict() for skipped in diagnosis.skipped],
                "notJudged": diagnosis.not_judged,
            }
        )
    else:
        _show(diagnosis)
    if diagnosis.findings or diagnosis.skipped:
        sys.exit(FINDING if diagnosis.findings else UNUSABLE)


def _show(diagnosis: Diagnosis) -> None:
    for finding in diagnosis.findings:
        _show_finding(f"[{finding.id}] ", "red", finding)
    for note in diagnosis.notes:
        _show_finding(f"Note [{note.id}] ", "yellow", note)
    if diagnosis.findings:
        total, color = counted(len(diagnosis.findings), "finding"), "red"
    else:
        total, color = "No findings", "yellow" if diagnosis.not_judged else "green"
    rest = "."
    if diagnosis.skipped:
        rest = f"; {counted(len(diagnosis.skipped), 'check')} could not run."
    elif diagnosis.not_judged:
        rest = " in what could be judged."
    show(styled(total, color, bold=True), rest)


def _show_finding(heading: str, color: str, finding: DoctorFinding) -> None:
    show(styled(heading, color), styled(finding.message, bold=True))
    show(styled(f"  {finding.remedy}"))
    if finding.command:
        show(styled(f"  $ {finding.command}", "cyan"))
    show()
