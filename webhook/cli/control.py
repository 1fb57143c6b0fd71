"""`usher control`."""

from functools import partial
from typing import Any

import click

from webhook.cli.daemon import flag, run, shared_flags, valid_name
from webhook.controllers import control as controllers


@click.command()
@shared_flags
@flag("--lease", default="usher", metavar="NAME", callback=valid_name, help="The Lease that elects a leader.")
def control(lease: str | None, **flags: Any) -> None:
    """Run the controllers: overflow, node labels and taints, and the status of team policies.

    Replicas elect a leader. Each flag is also a variable: USHER_LEASE for --lease.

    \b
      usher control --kubeconfig admin.conf --namespace pod-usher -p policy.yaml
    """
    run(flags, partial(controllers.control, lease or "usher"))
