"""`usher schema`."""

import click

from webhook.cli.terminal import show_json
from webhook.policy.schema import FORMATS, json_schema


@click.command()
@click.argument("kind", default="policy", type=click.Choice(list(FORMATS), case_sensitive=False))
def schema(kind: str) -> None:
    """Print the JSON Schema of a policy, a PlacementPolicy or a test file, for editors.

    \b
      usher schema > policy.schema.json
      usher schema test > test.schema.json

    \b
    Then make this the first line of the YAML file:
      # yaml-language-server: $schema=policy.schema.json
    """
    show_json(json_schema(kind))
