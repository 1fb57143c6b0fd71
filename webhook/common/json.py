"""Kubernetes objects stay plain dictionaries, so that fields which Usher does not know survive."""

from typing import Any

Json = dict[str, Any]
EMPTY: Json = {}  # stands in for an absent map; never written to
