"""Pods really slip past, and each command that audit prints is run."""

import contextlib
import os
import pty
import subprocess

import pytest

from tests.diagnosis.lab import TO_ZUN, ZUN, Lab
from tests.support.binaries import control_plane_program
from tests.support.objects import ZUN_LABEL, container, node, pod, workload, zun_node
from tests.support.usher import USHER, clean_environment
from tests.support.waiting import eventually

OFF_OLD = {"name": "off-old", "match": {}, "except": {"ownerKinds": ["Job"]}, "excludeHosts": ["old"]}
POLICY = ZUN | {"rules": [TO_ZUN, OFF_OLD]}


@pytest.fixture(scope="module")
def lab(each_cluster):
    for each in (node("new"), node("old"), zun_node()):
        each_cluster.api.create(each)
    each_cluster.start_scheduler()
    each_cluster.start_controller_manager()
    with Lab(each_cluster, POLICY).installed() as installed:
        yield installed


@pytest.fixture
def space(lab):
    return lab.api.new_namespace()


def findings(lab, space, **options):
    return lab.report("audit", "-n", space, **options)["findings"]


def bound_pods(lab, space, number):
    def probe():
        pods = [each for each in lab.api.list("pods", space) if each["spec"].get("nodeName")]
        return len(pods) == number and pods

    return eventually(probe)


def mend(lab, space, finding):
    """Also ends deleted pods, as their kubelet would."""
    folder = control_plane_program("kubectl", lab.cluster.version).parent
    environment = clean_environment(PATH=f"{folder}:{os.environ['PATH']}", HOME=str(lab.cluster.folder))
    command = ["bash", "-o", "pipefail", "-c", finding["command"]]
    with subprocess.Popen(command, env=environment) as process:

        def has_ended():
            for each in lab.api.list("pods", space):
                if each["metadata"].get("deletionTimestamp"):
                    lab.api.delete("pods", each["metadata"]["name"], space)
            return process.poll() is not None

        eventually(has_ended)
    assert process.returncode == 0


def test_what_the_webhook_placed_is_no_finding(lab, space):
    lab.api.create(workload("Deployment", replicas=2), space)
    lab.api.create(pod("routed", ZUN_LABEL), space)
    lab.api.create(pod("pinned", nodeName="new"), space)
    bound_pods(lab, space, 4)
    result = lab.run("audit", "-n", space)
    assert (result.exit_code, result.stdout) == (0, "No findings among 4 pods and 0 DaemonSets.\n")


def test_a_deployment_that_slipped_past_is_one_finding(lab, space):
    with lab.unregistered():
        lab.api.create(workload("Deployment", labels=ZUN_LABEL, replicas=3), space)
        names = sorted(each["metadata"]["name"] for each in bound_pods(lab, space, 3))
    (finding,) = findings(lab, space)
    assert (finding["id"], finding["kind"], finding["name"]) == ("unplaced", "Deployment", "web")
    assert finding["rules"] == ["to-zun", "off-old"]
    assert finding["pods"] == finding["misplacedPods"] == names
    assert lab.run("audit").exit_code == 1
    mend(lab, space, finding)
    where = {"fieldSelector": "spec.nodeName=virtual-kubelet"}
    assert eventually(lambda: lab.api.list("pods", space, **where))


@pytest.mark.parametrize("made", [pod(labels=ZUN_LABEL), workload("ReplicaSet", labels=ZUN_LABEL)])
def test_the_command_mends_a_pod_that_no_rollout_replaces(lab, space, made):
    with lab.unregistered():
        lab.api.create(made, space)
        bound_pods(lab, space, 1)
    (finding,) = findings(lab, space)
    mend(lab, space, finding)
    assert bound_pods(lab, space, 1)[0]["spec"]["nodeName"] == "virtual-kubelet"
    assert findings(lab, space) == []


def test_a_new_policy_is_judged_against_what_was_submitted(lab, space):
    lab.api.create(workload("Deployment"), space)
    bound_pods(lab, space, 1)
    (finding,) = findings(lab, space, policy={"rules": [OFF_OLD | {"excludeHosts": ["new"]}]})
    assert finding["id"] == "outdated"
    assert finding["message"] == (
        "would require kubernetes.io/hostname NotIn [new], "
        "no longer require kubernetes.io/hostname NotIn [old]"
    )
    assert finding["misplacedPods"] == finding["pods"]


def test_a_pod_that_would_be_denied_gets_no_command(lab, space):
    with lab.unregistered():
        limited = container(resources={"limits": {"cpu": "1"}})
        lab.api.create(pod(labels=ZUN_LABEL, containers=[limited]), space)
    (finding,) = findings(lab, space)
    assert (finding["id"], finding["command"]) == ("denied", None)
    assert "[limits]" in finding["message"]


def test_the_command_takes_a_daemon_set_off_the_virtual_node(lab, space):
    lab.api.create(workload("DaemonSet", pod_spec={"tolerations": [{"operator": "Exists"}]}), space)
    bound_pods(lab, space, 3)
    (finding,) = findings(lab, space)
    assert (finding["id"], finding["kind"]) == ("on-virtual-node", "DaemonSet")
    mend(lab, space, finding)
    assert findings(lab, space) == []
    eventually(lambda: lab.api.get("daemonsets", "web", space)["status"]["desiredNumberScheduled"] == 2)


def test_a_team_member_audits_one_namespace_and_hears_what_was_left_out(lab, space):
    with lab.unregistered():
        lab.api.create(pod(), space)
    with lab.granted({"resources": ["pods", "namespaces"], "verbs": ["get", "list"]}, namespace=space):
        run = {"user": "developer", "policy": POLICY}
        eventually(lambda: lab.run("audit", "-n", space, **run).exit_code == 1)
        assert "going on without the nodes" in lab.run("audit", "-n", space, **run).stderr
        result = lab.run("audit", **run)
    assert result.exit_code == 2
    assert "name one with -n" in result.stderr


def test_a_terminal_gets_a_progress_bar(lab):
    command = [USHER, "audit", "--kubeconfig", lab.cluster.kubeconfig]
    reader, terminal = pty.openpty()
    environment, seen = clean_environment(TERM="xterm"), b""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal, env=environment):
        os.close(terminal)
        with contextlib.suppress(OSError):  # how Linux ends a terminal's output
            while more := os.read(reader, 65536):
                seen += more
    os.close(reader)
    assert b"Pods" in seen
    assert "Pods" not in lab.run("audit").stderr


@pytest.mark.parametrize("mode", ["Audit", "Disabled"])
def test_a_policy_that_is_off_condemns_no_placed_pod_and_offers_no_command(lab, space, mode):
    lab.api.create(pod("placed"), space)
    with lab.unregistered():
        lab.api.create(pod("slipped"), space)
    off = POLICY | {"mode": mode}
    (finding,) = findings(lab, space, policy=off)
    assert (finding["id"], finding["name"], finding["command"]) == ("unplaced", "slipped", None)
    assert lab.run("explain", "pod/placed", "-n", space, policy=off).exit_code == 0


def test_explain_credits_the_guard_with_its_affinity(lab, space):
    spec = {"tolerations": [{"operator": "Exists"}], "restartPolicy": "Never"}
    lab.api.create(workload("Job", pod_spec=spec), space)
    name = bound_pods(lab, space, 1)[0]["metadata"]["name"]
    assert "(guard of zun)" in lab.run("explain", f"pod/{name}", "-n", space).stdout
