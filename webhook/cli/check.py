"""`usher check`."""

import sys

import click

from webhook.cli.inputs import read_policy, source_name
from webhook.cli.terminal import FINDING, show, show_json, styled
from webhook.policy.mistakes import InvalidError
from webhook.scheduling.text import counted


@click.command()
@click.argument("file", type=click.Path(allow_dash=True))
@click.option("-o", "--output", type=click.Choice(["text", "json"]), default="text", show_default=True)
def check(file: str, output: str) -> None:
    """Validate a policy, or a ConfigMap that holds one.

    \b
      usher check policy.yaml
      kubectl get configmap pod-usher -n pod-usher -o yaml | usher check -
    """
    try:
        policy = read_policy(file)
    except InvalidError as error:
        if output != "json":
            raise
        show_json({"valid": False, "mistakes": [each._asdict() for each in error.mistakes]})
        sys.exit(FINDING)
    if output == "json":
        show_json({"valid": True, "mistakes": [], "hash": policy.hash, "rules": len(policy.rules)})
    else:
        summary = f"{counted(len(policy.rules), 'rule')}, mode {policy.mode}, hash {policy.hash}"
        show(styled(f"{source_name(file)}: "), styled("valid", "green"), f" ({summary})")
