"""`usher serve`."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

import click
import orjson

from webhook.cli.daemon import PORT, flag, run, shared_flags, valid_name
from webhook.server import serve as server

_SECONDS = click.FloatRange(0, 86400)
_POD = {
    "metadata": {"name": "nginx", "labels": {"pod-usher.io/target": "zun"}},
    "spec": {"containers": [{"name": "nginx", "image": "nginx"}]},
}
_REVIEW = {
    "apiVersion": "admission.k8s.io/v1",
    "kind": "AdmissionReview",
    "request": {
        "uid": "1",
        "kind": {"kind": "Pod"},
        "operation": "CREATE",
        "namespace": "default",
        "object": _POD,
    },
}


@click.command()
@shared_flags
@flag("--port", default=8443, type=PORT, metavar="PORT", help="For /mutate and /validate, over TLS.")
@flag(
    "--cert-dir",
    default="certs",
    type=click.Path(),
    metavar="DIR",
    help="Holds tls.crt, tls.key and ca.crt. A development set is made if it has none.",
)
@flag(
    "--cert-secret", metavar="NAME", callback=valid_name, help="Manage certificates in this Secret instead."
)
@flag(
    "--webhook-config",
    metavar="NAME",
    callback=valid_name,
    help="With --cert-secret: whose caBundle to keep.",
)
@flag("--service", metavar="NAME", callback=valid_name, help="With --cert-secret: the Service to certify.")
@flag("--ca-overlap", default=300, type=_SECONDS, metavar="SECONDS", help="Each stage of a CA rotation.")
@flag("--shutdown-delay", default=5, type=_SECONDS, metavar="SECONDS", help="Keep serving after SIGTERM.")
def serve(**flags: Any) -> None:
    """Run the admission webhook.

    Each flag is also a variable: USHER_CERT_DIR for --cert-dir.

    \b
      usher serve
      usher serve -p policy.yaml --host 0.0.0.0 --cert-dir /etc/usher/tls
    """
    settings = server.ServeSettings(
        **{name: flags.pop(name) for name in server.ServeSettings.__annotations__}
    )
    if 0 < sum(map(bool, (settings.cert_secret, settings.webhook_config, settings.service))) < 3:
        raise click.UsageError("--cert-secret, --webhook-config and --service go together")
    run(flags, partial(server.serve, settings, partial(_suggest, flags["host"], settings)), is_webhook=True)


def _suggest(host: str, settings: server.ServeSettings) -> None:
    host = "127.0.0.1" if host in ("", "0.0.0.0") else "::1" if host == "::" else host
    url = f"https://{f'[{host}]' if ':' in host else host}:{settings.port}/mutate"
    authority = shlex.quote(str(Path(settings.cert_dir, "ca.crt").absolute()))
    click.echo(
        "Usher is serving with a development certificate. From another terminal, try:\n\n"
        f"  curl --cacert {authority} {shlex.quote(url)} -H 'Content-Type: application/json' \\\n"
        f"    -d {shlex.quote(orjson.dumps(_REVIEW).decode())}\n\n"
        "The answer's patch is in base64; `usher mutate` shows the same in plain YAML. Ctrl-C stops."
    )
