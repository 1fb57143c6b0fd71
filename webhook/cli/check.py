"""`usher check`."""

import sys

import click

from webhook.cli.inputs import (
    namespace_option,
    output_option,
    policy_option,
    read_input,
    read_policy,
    source_name,
)
from webhook.cli.terminal import FINDING, say, show, show_json, styled
from webhook.common.text import counted
from webhook.documents.mistakes import InvalidError
from webhook.offline.check import judge_file


@click.command()
@click.argument("file", type=click.Path(allow_dash=True))
@policy_option("the embedded policy", "For PlacementPolicies: the cluster's policy.")
@namespace_option
@output_option("text", "json")
def check(file: str, policy_file: str | None, namespace: str, output: str) -> None:
    """Validate a policy, a ConfigMap that holds one, or PlacementPolicies.

    It also warns of rules that cannot do what they seem to. Warnings leave the exit status 0.

    \b
      usher check policy.yaml
      usher check -p policy.yaml placementpolicy.yaml
      kubectl get configmap pod-usher-policy -n pod-usher -o yaml | usher check -
    """
    source = source_name(file)
    try:
        verdict = judge_file(
            read_input(file), source, read_policy(policy_file) if policy_file else None, namespace
        )
    except InvalidError as error:
        if output != "json" or error.source != source:
            raise
        show_json({"valid": False, "mistakes": [each._asdict() for each in error.mistakes], "warnings": []})
        sys.exit(FINDING)
    policy = verdict.policy
    if policy and policy_file:
        raise click.UsageError(f"{source} is a policy itself; -p is for checking PlacementPolicies")
    if output == "json":
        warnings = [each._asdict() for each in verdict.warnings]
        facts = {"hash": policy.hash if policy else None, "rules": verdict.rules}
        show_json({"valid": True, "mistakes": [], "warnings": warnings, **facts})
        return
    for warning in verdict.warnings:
        say(f"Warning: {warning.at(source)}", "yellow")
    summary = [counted(verdict.rules, "rule")]
    summary += [f"mode {policy.mode}", f"hash {policy.hash}"] if policy else []
    summary += [counted(len(verdict.warnings), "warning")] if verdict.warnings else []
    show(styled(f"{source}: "), styled("valid", "green"), f" ({', '.join(summary)})")
