"""Picking one context out of kubeconfig files, by kubectl's rules.

The `kubernetes` package merges files the other way round (the last current-context wins), fails on
an empty one, and quotes whole user entries, tokens included, in its errors.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from webhook.cluster.errors import ClusterError

_FILE_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


@dataclass(frozen=True)
class Context:
    name: str
    namespace: str
    cluster: dict[str, Any]
    user: dict[str, Any] = field(repr=False)


def default_files() -> list[Path]:
    listed = [Path(entry) for entry in os.environ.get("KUBECONFIG", "").split(os.pathsep) if entry]
    candidates = [path.expanduser() for path in listed] or [Path("~/.kube/config").expanduser()]
    return [path for path in candidates if path.exists()]


def read_context(files: list[Path], name: str | None) -> Context:
    documents = [(path, _read(path)) for path in files]
    where = "kubeconfig " + os.pathsep.join(map(str, files))

    def entry(kind: str, wanted: object) -> dict[str, Any]:
        known = _entries(documents, kind)
        if str(wanted) not in known:
            raise ClusterError(f'{where} has no {kind} "{wanted}" (it has: {", ".join(known) or "none"})')
        return known[str(wanted)]

    name = name or next((str(d["current-context"]) for _, d in documents if d.get("current-context")), None)
    if not name:
        raise ClusterError(f"{where} sets no current-context")
    context = entry("context", name)
    cluster = entry("cluster", context.get("cluster"))
    user = entry("user", context["user"]) if context.get("user") else {}
    if not _is_url(str(cluster.get("server"))):
        raise ClusterError(f'{where}: the server of cluster "{context["cluster"]}" is not an https:// URL')
    if "as" in user:  # Ignoring it would act with other rights than the file asks for.
        raise ClusterError(f'{where}: user "{context["user"]}" impersonates ("as"), which is not supported')
    return Context(name, str(context.get("namespace", "default")), cluster, user)


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("https", "http") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:
            document: object = next(filter(None, yaml.safe_load_all(stream)), {})
    except OSError as error:
        raise ClusterError(f"cannot read kubeconfig {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f" at line {mark.line + 1}" if mark else ""
        raise ClusterError(f"kubeconfig {path} is not valid YAML{line}") from None
    if not isinstance(document, dict):
        raise ClusterError(f"kubeconfig {path} is not a mapping")
    return document


def _entries(documents: list[tuple[Path, dict[str, Any]]], kind: str) -> dict[str, dict[str, Any]]:
    """By name; the first file that defines a name wins."""
    found: dict[str, dict[str, Any]] = {}
    for path, document in documents:
        try:
            for item in document.get(kind + "s") or []:
                found.setdefault(str(item["name"]), _anchored(item.get(kind) or {}, path.absolute().parent))
        except (AttributeError, KeyError, TypeError):
            raise ClusterError(f'kubeconfig {path}: "{kind}s" must list "name" and "{kind}" pairs') from None
    return found


def _anchored(entry: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Without empty keys, and with paths taken as relative to the file that holds them."""
    entry = {key: value for key, value in entry.items() if value}
    for key in entry.keys() & _FILE_KEYS:
        entry[key] = str(folder / entry[key])
    if os.sep in entry.get("exec", {}).get("command", ""):
        entry["exec"] = {**entry["exec"], "command": str(folder / entry["exec"]["command"])}
    return entry
