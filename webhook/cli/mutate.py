"""`usher mutate`."""

import difflib
import sys

import click

from webhook.cli.inputs import namespace_option, output_option, policy_option, read_policy_and_objects
from webhook.cli.terminal import FINDING, say, show, show_json, styled
from webhook.reports.manifests import to_yaml
from webhook.reports.preview import Preview, Surroundings
from webhook.scheduling.names import Json

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(allow_dash=True))
@policy_option("the embedded policy")
@namespace_option
@output_option("yaml", "json", "patch", "diff")
def mutate(files: tuple[str, ...], policy_file: str | None, namespace: str, output: str) -> None:
    """Print manifests as admission would leave them.

    A workload is printed whole, with its template as its pods would be admitted. Other kinds pass
    through; Namespaces and PlacementPolicies among them count. A denied pod is left out.

    \b
      usher mutate -p policy.yaml -o diff deployment.yaml
      helm template shop ./chart | usher mutate -p policy.yaml -n shop -
    """
    policy, manifests = read_policy_and_objects(policy_file, files)
    surroundings = Surroundings(policy, manifests, namespace)
    for problem in surroundings.problems:
        say(problem, "red")
    previews = [(each.object, surroundings.preview(each.object)) for each in manifests]
    results: list[Json] = []
    for obj, preview in previews:
        if preview:
            _report(preview)
        if preview and preview.kind == "Pod" and preview.decision.denial:
            continue
        results.append(preview.admitted if preview else obj)
        if preview and output == "patch":
            show_json(preview.decision.patch, indent=False)
        elif preview and output == "diff":
            _show_diff(obj, preview)
    if output == "yaml":
        click.echo("---\n".join(map(to_yaml, results)), nl=False)
    elif output == "json":
        is_single = len(results) == len(manifests) == 1
        show_json(results[0] if is_single else {"apiVersion": "v1", "kind": "List", "items": results})
    if surroundings.problems or any(preview and preview.decision.denial for _, preview in previews):
        sys.exit(FINDING)


def _report(preview: Preview) -> None:
    for warning in preview.decision.warnings:
        say(f"Warning: {preview.title}: {warning.text}", "yellow")
    if denial := preview.decision.denial:
        whose = "" if preview.kind == "Pod" else "its pods will be denied: "
        say(f"Denied: {preview.title}: {whose}{denial}", "red")


def _show_diff(obj: Json, preview: Preview) -> None:
    before, after = to_yaml(obj).splitlines(), to_yaml(preview.admitted).splitlines()
    for line in difflib.unified_diff(
        before, after, preview.title, f"{preview.title} (admitted)", lineterm=""
    ):
        show(styled(line, _COLOURS.get(line[0])))
