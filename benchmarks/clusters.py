"""Filling a control plane."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.api import Api

NAME = "pod-usher"


def in_parallel(cluster, work, items):
    """`work` gets a client of its thread's own, and an item."""
    local = threading.local()

    def connect():
        local.api = cluster.api_as("admin")

    with ThreadPoolExecutor(4, initializer=connect) as threads:
        return list(threads.map(lambda item: work(local.api, item), items))


def create_all(cluster, objects):
    """Each names its own namespace."""
    return in_parallel(cluster, Api.create, objects)


def namespace(name, **labels):
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def policy_configmap(name, text):
    metadata = {"name": name, "namespace": "default"}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"policy.yaml": text}}
