"""Gathers the node's programs in one folder and fetches the rest: the cluster's network has no way out."""

import shutil
import sys
from pathlib import Path

from tests.support.binaries import ETCD, KUBECTL, NEWEST, SERVERS, fetch
from tests.support.helm import HELM

PROMETHEUS = "prometheus ==2.34.0"  # Debian's build, which brings promtool, cannot discover pods.
PROGRAMS = {
    ETCD: ["etcd"],
    KUBECTL: ["kubectl"],
    SERVERS[NEWEST]: ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy", "kubelet"],
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    for spec, names in PROGRAMS.items():
        for name in names:
            shutil.copy(fetch(spec) / name, folder)
    for spec in (*HELM.values(), PROMETHEUS):
        fetch(spec)
