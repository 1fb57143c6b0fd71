"""The README's Install section, line by line as it stands in the file. The tests run in this order."""

import ipaddress
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.e2e.release import IMAGE, NODE, PATIENCE, Release, api
from tests.support.binaries import fetch
from tests.support.helm import HELM, NAMESPACE
from tests.support.objects import zun_node
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
SECTION = (ROOT / "README.md").read_text().partition("\n## Install\n")[2].partition("\n## ")[0]
INSTALL, TRY = (
    block.replace("\\\n", "").splitlines() for block in re.findall(r"```sh\n(.*?)```", SECTION, re.DOTALL)
)
JOB = yaml.safe_load((ROOT / "examples" / "job.yaml").read_text())


def run(line):
    """Runs one line in a shell, and returns its output. cluster.sh has set KUBECONFIG."""
    environment = {**os.environ, "PATH": f"{fetch(HELM[4])}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-c", line],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=360,
        check=False,
    )
    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
    return done.stdout


def stand_in_for(image):
    """Gives the image of build.sh another name on the node, which has no registry to pull from."""
    run(f"ctr images tag --force {IMAGE['repository']}:{IMAGE['tag']} {image}")


def placements():
    """Returns the node and the rules that the README's last line shows, by the first word of a pod's name."""
    rows = [line.split() for line in run(TRY[-1]).splitlines()[1:]]
    return {name.partition("-")[0]: (node, rules) for name, node, rules in rows}


@pytest.fixture(scope="module")
def release():
    """Only describes and removes the release: the README's lines install it."""
    installed = Release(NAMESPACE, {})
    try:
        yield installed
    finally:
        installed.kubectl("delete", "--namespace=default", "--ignore-not-found", "job/hello")
        api.delete("pods", namespace="default")
        installed.kubectl("delete", "--ignore-not-found", "node/virtual-kubelet")
        installed.uninstall()


def test_the_install_lines_work(release):
    build, push, *others = INSTALL
    image = push.removeprefix("docker push ")
    assert build == f"docker build --tag {image} ."
    stand_in_for(image)
    for line in others:
        run(line)
    addresses = [ipaddress.ip_address(replica["status"]["podIP"]) for replica in release.pods()]
    assert [f"IPv{address.version}" for address in addresses] == [os.environ["NODELAB_FAMILY"]] * 2


def test_the_job_completes_and_nginx_waits_for_a_virtual_node(release):
    stand_in_for("docker.io/library/" + JOB["spec"]["template"]["spec"]["containers"][0]["image"])
    for line in TRY:
        run(line)
    assert release.kubectl("logs", "--namespace=default", "job/hello") == "hello\n"
    assert placements() == {"hello": (NODE, "batch"), "nginx": ("<none>", "to-zun")}


def test_nginx_is_bound_to_a_stand_in_for_the_virtual_node(release):
    api.create(zun_node())
    eventually(lambda: placements()["nginx"] == ("virtual-kubelet", "to-zun"), PATIENCE, 0.5)
    assert "forbidden" not in release.logs().lower()
