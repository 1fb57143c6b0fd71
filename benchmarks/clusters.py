"""Filling a control plane."""

import base64
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import requests

from benchmarks.samples import compact
from tests.support.api import Api, collection
from tests.support.kubelet import booted_node
from tests.support.waiting import eventually
from webhook.scheduling.names import HOSTNAME

NAME = "pod-usher"
_NODE_KINDS = 7
_ETCD_FOLDERS = {"Node": "minions", "Pod": "pods"}
# etcd takes 128 writes and 1.5 MiB in one transaction.
_MOST_WRITES, _MOST_BYTES = 128, 400_000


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


def copy_of(stored, name, space=None):
    """Returns another object like one that the API server has stored, with its defaults and its status."""
    metadata = stored["metadata"] | {"name": name, "uid": str(uuid.uuid4())}
    del metadata["resourceVersion"]
    return stored | {"metadata": metadata | ({"namespace": space} if space else {})}


def store_all(cluster, copies):
    """Writes nodes or pods straight into etcd: through the API server, 30,000 take a quarter of an hour."""
    with requests.Session() as session:
        session.trust_env = False
        for batch in _batches(copies):
            writes = [{"requestPut": {"key": _base64(key), "value": _base64(value)}} for key, value in batch]
            response = session.post(f"{cluster.etcd_url}/v3/kv/txn", json={"success": writes}, timeout=60)
            assert response.ok, response.text
    # Version 0 is read from the API server's cache, which has then taken in all of them.
    last = copies[-1]
    path = f"{collection(last, None)}/{last['metadata']['name']}?resourceVersion=0"
    eventually(lambda: cluster.api.request("GET", path), 300, 0.5)


def _batches(copies):
    """Yields lists of etcd's keys and values."""
    batch, size = [], 0
    for copy in copies:
        metadata, value = copy["metadata"], compact(copy)
        parts = ["/registry", _ETCD_FOLDERS[copy["kind"]], metadata.get("namespace"), metadata["name"]]
        batch.append(("/".join(filter(None, parts)).encode(), value))
        size += len(value)
        if len(batch) == _MOST_WRITES or size > _MOST_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _base64(data):
    return base64.b64encode(data).decode()


def add_cloud_nodes(cluster, count, taints=()):
    """Adds node-0 and so on, with about as many labels as a cloud gives its nodes."""
    originals = [cluster.api.create(cloud_node(number, taints)) for number in range(_NODE_KINDS)]
    copies = [copy_of(originals[n % _NODE_KINDS], f"node-{n}") for n in range(_NODE_KINDS, count)]
    for copy in copies:
        metadata = copy["metadata"]
        metadata["labels"] = metadata["labels"] | {HOSTNAME: metadata["name"]}
    store_all(cluster, copies)


def cloud_node(number, taints=()):
    labels = {f"cloud.example.com/property-{index}": f"value-{number % _NODE_KINDS}" for index in range(20)}
    return booted_node(f"node-{number}", labels, taints)


def namespace(name, **labels):
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def policy_configmap(name, text):
    metadata = {"name": name, "namespace": "default"}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"policy.yaml": text}}
