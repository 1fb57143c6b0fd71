"""Where the API server is and how to prove who we are. The only module that imports `kubernetes`."""

import asyncio
import hashlib
import ipaddress
import logging
import time
import urllib.parse
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp

from webhook.cluster.errors import ClusterError
from webhook.cluster.kubeconfig import Context

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_REREAD_AFTER = 60.0  # as client-go does for token files
_PLUGIN_TIMEOUT = 120.0  # a plugin may wait for a login in a browser


@dataclass(frozen=True)
class Credentials:
    configuration: Any = field(repr=False)
    authorization: str | None = field(repr=False)
    tls_digest: bytes  # differs when the old connections no longer do
    stale_at: float  # by the wall clock, which runs on while a laptop sleeps

    @property
    def server(self) -> str:
        return str(self.configuration.host)

    @property
    def server_name(self) -> str | None:
        return self.configuration.tls_server_name or None

    def session(self) -> aiohttp.ClientSession:
        from kubernetes.aio.client.rest import RESTClientObject

        try:
            tls = RESTClientObject(self.configuration).ssl_context
        except (OSError, ValueError) as error:
            raise ClusterError(f"the cluster's CA or the client certificate is unusable: {error}") from None
        connector = aiohttp.TCPConnector(ssl=tls)
        return aiohttp.ClientSession(connector=connector, proxy=self.configuration.proxy, read_bufsize=2**16)


async def from_service_account() -> Credentials:
    from kubernetes.aio.client import Configuration
    from kubernetes.aio.config import ConfigException
    from kubernetes.aio.config.incluster_config import InClusterConfigLoader

    configuration = Configuration()
    loader = InClusterConfigLoader(
        str(SERVICE_ACCOUNT / "token"), str(SERVICE_ACCOUNT / "ca.crt"), try_refresh_token=False
    )
    try:
        loader.load_and_set(configuration)
        return _finish(configuration, time.time() + _REREAD_AFTER)
    except (ConfigException, OSError, ValueError) as error:
        raise ClusterError(f"cannot use the service account in {SERVICE_ACCOUNT}: {error}") from None


async def from_context(context: Context) -> Credentials:
    from kubernetes.aio.client import Configuration
    from kubernetes.aio.config import kube_config

    problems: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        """When a plugin fails, the loader only logs that, and goes on as an anonymous user."""
        if record.levelno >= logging.ERROR:
            problems.append(f"{context.user.get('exec', {}).get('command')}: {record.getMessage()}")
        return False

    document = {
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": context.cluster}],
        "users": [{"name": "it", "user": context.user}],
    }
    configuration = Configuration()
    kube_config.logger.addFilter(collect)
    try:
        loader = kube_config.KubeConfigLoader(document, "it")
        async with asyncio.timeout(_PLUGIN_TIMEOUT):
            await loader.load_and_set(configuration)
        if not problems:
            return _finish(configuration, _stale_at(context, loader))
    except Exception as error:  # The loader passes on whatever a malformed entry causes.
        problems.append(str(error) or type(error).__name__)
    finally:
        kube_config.logger.removeFilter(collect)
    raise ClusterError(f'cannot load the credentials of context "{context.name}": {problems[0]}')


def _stale_at(context: Context, loader: Any) -> float:
    if expiry := getattr(loader, "exec_plugin_expiry", None):
        return float(expiry.timestamp()) - 10
    if "exec" in context.user or "auth-provider" in context.user:
        return float("inf")  # until the API server refuses them
    return time.time() + _REREAD_AFTER


def _finish(configuration: Any, stale_at: float) -> Credentials:
    # Python 3.13's strict mode rejects the CAs of older EKS and GKE clusters. Verification stays on.
    configuration.disable_strict_ssl_verification = True
    configuration.proxy = configuration.proxy or proxy_for(configuration.host)
    # aiohttp's reading of the environment knows no ranges in NO_PROXY, and lets ~/.netrc clash with a token.
    configuration.client_session_kwargs = {"trust_env": False, "read_bufsize": 2**16}
    digest = hashlib.sha256()
    for file in filter(None, (configuration.ssl_ca_cert, configuration.cert_file, configuration.key_file)):
        digest.update(Path(file).read_bytes())
    authorization = configuration.api_key.get("BearerToken", "").strip()
    if not authorization.isprintable():
        raise ValueError("the token holds a line break or a control character")
    return Credentials(configuration, authorization or None, digest.digest(), stale_at)


def proxy_for(server: str) -> str | None:
    """HTTPS_PROXY and NO_PROXY as Go reads them: with address ranges, and never for loopback."""
    url = urllib.parse.urlsplit(server)
    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get(url.scheme)
    if not proxy or url.hostname == "localhost" or urllib.request.proxy_bypass(url.netloc):
        return None
    ranges = ["127.0.0.0/8", "::1", *proxies.get("no", "").split(",")]
    if any(_within(url.hostname or "", entry.strip()) for entry in ranges):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _within(host: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False
