"""`usher serve`: from the certificate to the last closed connection."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from webhook import __version__
from webhook.cluster.backoff import wait
from webhook.runtime.process import Runtime, StartError
from webhook.server.admission import Admission
from webhook.server.handler import Handler
from webhook.server.record import Recorder
from webhook.tls import directory
from webhook.tls.secret import SecretKeeper
from webhook.tls.serving import CertificateError, ServingCertificate

log = logging.getLogger(__name__)

# The API server keeps a connection for 90 s, and does not retry a POST on one that we closed.
KEEP_ALIVE = 300
_QUIET = 0.5
_LONGEST_DRAIN = 10


@dataclass(frozen=True)
class ServeSettings:
    port: int
    cert_dir: str
    cert_secret: str | None
    webhook_config: str | None
    service: str | None
    ca_overlap: float
    shutdown_delay: float


def http_server(handler: Handler) -> web.Server:
    # aiohttp would log the bytes of a request that it cannot parse, and those may be a pod's secrets.
    silent = logging.Logger("aiohttp", logging.CRITICAL)
    return web.Server(
        handler.handle, access_log=None, logger=silent, keepalive_timeout=KEEP_ALIVE, auto_decompress=False
    )


async def serve(settings: ServeSettings, on_development: Callable[[], None], runtime: Runtime) -> None:
    """`on_development` is called once it listens, if the certificate is a development one."""
    followed = runtime.settings.policy_configmap
    configmap = (runtime.namespace, followed) if followed else None
    admission = Admission(runtime.live, runtime.namespaces, runtime.teams, configmap)
    handler = Handler(admission, Recorder(runtime.metrics, runtime.live))
    serving = ServingCertificate()
    is_development = _follow_certificate(settings, runtime, serving)
    server = http_server(handler)
    listener = await runtime.listen(server, settings.port, serving.context)
    await runtime.started()
    log.info(
        "listening", extra={"host": runtime.settings.host, "port": settings.port, "version": __version__}
    )
    if is_development:
        on_development()
    await runtime.terminating.wait()
    log.info("stopping")
    handler.is_draining = True
    await wait(runtime.interrupted, settings.shutdown_delay)  # The API server learns of the stop only later.
    listener.close()
    # Its pooled connections outlive the endpoint. One that is closed while in use would fail a call.
    deadline = time.monotonic() + _LONGEST_DRAIN
    while (left := min(handler.last_request + _QUIET, deadline) - time.monotonic()) > 0:
        if await wait(runtime.interrupted, left):
            break
    server.pre_shutdown()
    await server.shutdown(0.1 if runtime.interrupted.is_set() else 5)


def _follow_certificate(settings: ServeSettings, runtime: Runtime, serving: ServingCertificate) -> bool:
    def report(problem: str | None) -> None:
        runtime.metrics.reloaded("certificate", problem, expires=serving.expires)
        if serving.expires:
            expiry.set(serving.expires.timestamp())

    expiry = runtime.metrics.gauge("certificate_expiry_timestamp_seconds", "When the certificate expires.")
    expiry.set(float("nan"))  # 0 would read as long expired
    if settings.cert_secret and settings.webhook_config and settings.service:
        keeper = SecretKeeper(
            runtime.cluster("--cert-secret"),
            serving,
            report,
            namespace=runtime.namespace,
            secret=settings.cert_secret,
            webhook_config=settings.webhook_config,
            service=settings.service,
            ca_overlap=settings.ca_overlap,
        )
        runtime.health.conditions["a certificate that caBundle trusts"] = lambda: keeper.trusted
        runtime.spawn(keeper.run())
        return False
    is_development = False
    try:
        is_development = directory.ensure_development_set(settings.cert_dir, [runtime.settings.host])
        directory.load_directory(settings.cert_dir, serving)
        report(None)
    except CertificateError as error:
        if not Path(settings.cert_dir, "..data").exists():  # A mounted Secret may yet be filled.
            raise StartError(str(error)) from None
    runtime.health.conditions["a certificate"] = lambda: serving.certificate
    runtime.spawn(directory.follow_directory(settings.cert_dir, serving, report))
    return is_development
