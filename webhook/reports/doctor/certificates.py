"""The `caBundle` of each entry against the certificate in the Secret."""

import base64
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from cryptography import x509

from webhook.cluster.client import Client
from webhook.reports.commands import Commands
from webhook.reports.doctor.findings import Finding, some
from webhook.reports.installation import Installation
from webhook.scheduling.names import Json
from webhook.scheduling.pods import EMPTY
from webhook.tls import issuing, pem

_SOON = timedelta(days=14)  # as the chart's alert has it


def check_bundles(installation: Installation, entries: Sequence[Json], commands: Commands) -> list[Finding]:
    # A URL may have a certificate that the API server's own roots trust.
    bare = [each["name"] for each in entries if "service" in each["clientConfig"] and not _bundle(each)]
    if not bare:
        return []
    remedy = _remedy(
        installation, commands, "Set certificates.caBundle, or see to cert-manager's CA injector."
    )
    return [Finding("ca-bundle-missing", f"the caBundle of {some(bare)} holds no certificate", *remedy, bare)]


async def check_certificate(
    client: Client, installation: Installation, entries: Sequence[Json], commands: Commands, now: datetime
) -> list[Finding]:
    name = _secret_name(installation)
    if name is None:
        return []  # Nothing to compare with. The dry run shows whether the API server trusts it.
    namespace = installation.flags.get("namespace") or installation.namespace
    secret = await client.find(f"/api/v1/namespaces/{namespace}/secrets/{name}")
    chain = pem.read_bundle(base64.b64decode(((secret or EMPTY).get("data") or EMPTY).get("tls.crt") or ""))
    where = f"the Secret {namespace}/{name}"
    renew = _remedy(installation, commands, f"Put a new certificate into {where}, or see to its issuer.")
    if not chain:
        fault = "has no readable tls.crt" if secret else "does not exist"
        return [Finding("certificate-missing", f"{where} {fault}", *renew)]
    leaf = next((each for each in chain if not _has_issued(each, chain)), chain[0])
    found = [*_check_leaf(leaf, installation, f"the certificate in {where}", renew, now)]
    bundles = {entry["name"]: _bundle(entry) for entry in entries}
    if wary := [
        entry for entry, bundle in bundles.items() if bundle and not _is_trusted(leaf, chain, bundle, now)
    ]:
        message = f"the caBundle of {some(wary)} has no valid CA that signed the certificate in {where}"
        remedy = _remedy(installation, commands, "Set certificates.caBundle to the CA that signed it.")
        found.append(Finding("ca-bundle-mismatch", message, *remedy, wary))
    return found


def _check_leaf(
    leaf: x509.Certificate,
    installation: Installation,
    subject: str,
    renew: tuple[str, str | None],
    now: datetime,
) -> Iterator[Finding]:
    if service := installation.pod_entry["clientConfig"].get("service"):
        host = f"{service['name']}.{service['namespace']}.svc"
        names = issuing.hosts_of(leaf)
        if not {host, f"*.{host.partition('.')[2]}"} & {each.lower() for each in names}:
            message = f"{subject} is for {some(names) or 'no name'}, and not for {host}"
            yield Finding("certificate-wrong-name", message, *renew)
    begins, ends = leaf.not_valid_before_utc, leaf.not_valid_after_utc
    if not begins <= now <= ends:
        message = f"{subject} is valid only from {begins:%Y-%m-%d %H:%M} to {ends:%Y-%m-%d %H:%M} UTC"
        yield Finding("certificate-expired", message, *renew)
    elif ends - now < min(_SOON, (ends - begins) / 5):  # A short-lived one is always near its end.
        yield Finding("certificate-expiring", f"{subject} expires at {ends:%Y-%m-%d %H:%M} UTC", *renew)


def _bundle(entry: Json) -> list[x509.Certificate]:
    return pem.read_bundle(base64.b64decode(entry["clientConfig"].get("caBundle") or ""))


def _has_issued(certificate: x509.Certificate, chain: Sequence[x509.Certificate]) -> bool:
    return any(each != certificate and issuing.signed_by(each, certificate) for each in chain)


def _is_trusted(
    leaf: x509.Certificate,
    chain: Sequence[x509.Certificate],
    bundle: Sequence[x509.Certificate],
    now: datetime,
) -> bool:
    path = [leaf]
    for certificate in path:
        if certificate in bundle:
            return True
        path += [
            each
            for each in (*bundle, *chain)
            if each not in path and now <= each.not_valid_after_utc and issuing.signed_by(certificate, each)
        ]
    return False


def _secret_name(installation: Installation) -> str | None:
    if installation.deployment is None:
        return None
    if name := installation.flags.get("cert-secret"):
        return name
    spec = installation.deployment["spec"]["template"]["spec"]
    mounts = (mount for container in spec["containers"] for mount in container.get("volumeMounts") or ())
    mounted = {each["name"] for each in mounts if each["mountPath"] == installation.flags.get("cert-dir")}
    volumes = (each for each in spec.get("volumes") or () if each["name"] in mounted)
    return next((each["secret"]["secretName"] for each in volumes if "secret" in each), None)


def _remedy(installation: Installation, commands: Commands, by_hand: str) -> tuple[str, str | None]:
    if not installation.flags.get("cert-secret"):
        return by_hand, None
    logs = commands.kubectl(installation.namespace, "logs", "-l", "app.kubernetes.io/component=webhook")
    return "A running replica mends this by itself: see that one runs, and read why it cannot.", logs
