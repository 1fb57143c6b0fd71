"""What the Secret of self-managed certificates holds, and the next step to take. No clock and no I/O.

The layout is a stored format (docs/certificates.md). The stage of a CA rotation is not stored: it
follows from how many CAs `ca.crt` holds and from which of them signed `tls.crt`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from webhook.tls import issuing, pem
from webhook.tls.issuing import Pair
from webhook.tls.pem import CertificateError

Request = Literal["certificate", "ca"]

_CA_NAME = "pod-usher CA"
_RENEW_BEFORE = timedelta(days=90)
_ROTATE_BEFORE = issuing.SERVING_LIFETIME  # so that no serving certificate is cut short by its CA


@dataclass(frozen=True)
class Stored:
    """What is missing or damaged is None."""

    bundle: tuple[x509.Certificate, ...] = ()
    ca: Pair | None = None
    serving: Pair | None = None


@dataclass(frozen=True)
class Step:
    action: str
    result: Stored
    answers: Request | None = None


def service_hosts(service: str, namespace: str) -> list[str]:
    name = f"{service}.{namespace}"
    return [f"{name}.svc", f"{name}.svc.cluster.local", name, service, "localhost", "127.0.0.1"]


def read(files: Mapping[str, bytes]) -> Stored:
    bundle = pem.read_bundle(files.get("ca.crt", b""))
    ours = [ca for ca in bundle if issuing.common_name(ca.subject) == _CA_NAME and issuing.signed_by(ca, ca)]
    serving = _pair(pem.read_bundle(files.get("tls.crt", b"")), files.get("tls.key", b""))
    return Stored(tuple(bundle), _pair(ours, files.get("ca.key", b"")), serving)


def write(stored: Stored) -> dict[str, bytes]:
    files = {"ca.crt": pem.certificates_pem(*stored.bundle)}
    if stored.ca:
        files["ca.key"] = pem.key_pem(stored.ca.key)
    if stored.serving:
        files["tls.crt"] = pem.certificates_pem(stored.serving.certificate)
        files["tls.key"] = pem.key_pem(stored.serving.key)
    return files


def verifies(
    serving: Pair | None, bundle: Sequence[x509.Certificate], hosts: Sequence[str], now: datetime
) -> bool:
    """Whether a client that trusts `bundle` accepts it under each of these names."""
    return (
        serving is not None
        and _current(serving.certificate, now)
        and issuing.covers(serving.certificate, hosts)
        and any(_current(ca, now) and issuing.signed_by(serving.certificate, ca) for ca in bundle)
    )


def next_step(
    stored: Stored,
    hosts: Sequence[str],
    now: datetime,
    *,
    request: Request | None = None,
    settled: bool = False,
    published: Sequence[x509.Certificate] = (),
    served: Pair | None = None,
) -> Step | None:
    """`settled`: `stored` has been published for the overlap, so every replica and API server has it.

    `published` is what the registration trusts and `served` what this replica presents. With them, even
    a lost Secret is replaced in stages.
    """
    ca, serving = stored.ca, stored.serving
    trusted = tuple(each for each in dict.fromkeys([*stored.bundle, *published]) if _current(each, now))

    if not ca or request == "ca" or not _current(ca.certificate, now, _ROTATE_BEFORE):
        ca = issuing.issue_ca(_CA_NAME, now)
        kept = next((pair for pair in (serving, served) if verifies(pair, trusted, hosts, now)), None)
        result = Stored((ca.certificate, *trusted), ca, kept or issuing.issue_serving(ca, hosts, now))
        return Step("added a CA", result, "ca")

    def issued(action: str, bundle: tuple[x509.Certificate, ...], names: Sequence[str] = hosts) -> Step:
        return Step(action, Stored(bundle, ca, issuing.issue_serving(ca, names, now)), "certificate")

    if not serving or not verifies(serving, stored.bundle, (), now):
        return issued("replaced an unusable certificate", trusted)
    if not issuing.covers(serving.certificate, hosts):
        # Its names stay, or replicas that disagree about the Service would overwrite each other for ever.
        return issued("added missing names", trusted, [*hosts, *issuing.hosts_of(serving.certificate)])
    if not issuing.signed_by(serving.certificate, ca.certificate):
        return issued("switched to the new CA", stored.bundle) if settled else None
    if request == "certificate" or not _current(serving.certificate, now, _RENEW_BEFORE):
        return issued("renewed the certificate", stored.bundle)
    if settled and len(stored.bundle) > 1:
        return Step("dropped the old CA", Stored((ca.certificate,), ca, serving))
    return None


def _current(certificate: x509.Certificate, now: datetime, margin: timedelta = timedelta()) -> bool:
    return certificate.not_valid_before_utc <= now <= certificate.not_valid_after_utc - margin


def _pair(certificates: Sequence[x509.Certificate], key_pem: bytes) -> Pair | None:
    try:
        key = pem.read_key(key_pem)
    except CertificateError:
        return None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        return None
    return next((Pair(each, key) for each in certificates if each.public_key() == key.public_key()), None)
