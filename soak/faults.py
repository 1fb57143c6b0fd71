"""What is done to the installation. Each fault returns once its effect has been seen."""

import base64
import ssl
import time

import requests

from soak.expectation import broken_policy, policy
from soak.installation import NAME
from soak.record import KILLED, RECOVERY, RESTARTED, Generation, Outage
from tests.support.waiting import eventually


class Faults:
    def __init__(self, installation, record):
        self._installation, self._record = installation, record
        self._victim = installation.replicas[-1]  # The first one lives throughout.
        # The faults of one lane come one at a time, and the lanes run side by side.
        self.lanes = {
            "servers": {
                "Replica stopped": self.stop_replica,
                KILLED: self.kill_replica,
                RESTARTED: self.restart_api_server,
                "etcd compacted": self.compact_etcd,
            },
            "leaders": {"Leader stopped": self.stop_leader, "Leader killed": self.kill_leader},
            "policy": {"Policy changed": self.change_policy, "Policy broken": self.break_policy},
            "certificates": {"Certificate renewed": self.renew_certificate, "CA rotated": self.rotate_ca},
        }

    def stop_replica(self):
        self._draw_calls()
        self._stop(self._victim)
        self._replace_replica()

    def kill_replica(self):
        self._draw_calls()
        self._record.outages.append(outage := Outage(KILLED, time.monotonic()))
        self._victim.kill()
        outage.over = time.monotonic()
        self._replace_replica()
        _sit_out(outage)

    def _draw_calls(self):
        """The loss of a replica that nobody calls would show nothing."""

        def is_called():
            self._installation.connect_anew()
            time.sleep(1)
            before = self._victim.metric("usher_reviews_total")
            time.sleep(0.5)
            return self._victim.metric("usher_reviews_total") > before

        eventually(is_called)

    def _replace_replica(self):
        service = self._installation.service
        eventually(lambda: self._victim not in service.endpoints)
        self._victim.start()
        eventually(lambda: self._victim in service.endpoints)

    def _stop(self, usher):
        status = usher.stop()
        assert status == 0, f"the exit status was {status}"

    def restart_api_server(self):
        self._record.outages.append(outage := Outage(RESTARTED, time.monotonic()))
        self._installation.cluster.kill("kube-apiserver")
        self._installation.cluster.start_apiserver()
        outage.over = time.monotonic()
        _sit_out(outage)

    def compact_etcd(self):
        url = f"{self._installation.cluster.etcd_url}/v3"
        with requests.Session() as session:
            session.trust_env = False
            revision = session.post(f"{url}/maintenance/status", json={}, timeout=30).json()["header"][
                "revision"
            ]
            body = {"revision": revision, "physical": True}
            session.post(f"{url}/kv/compaction", json=body, timeout=30).raise_for_status()

    def stop_leader(self):
        self._stop(leader := self._installation.leader())
        leader.start()
        self._installation.leader()

    def kill_leader(self):
        (leader := self._installation.leader()).kill()
        leader.start()
        self._installation.leader()

    def change_policy(self):
        generations = self._record.generations
        before = eventually(lambda: _policy_info(self._installation.replicas[0]))
        generations.append(Generation(time.monotonic()))
        self._write_policy(policy(len(generations) - 1), None)
        self._await_replicas(lambda each: _policy_info(each) != before and not _has_refused(each))
        generations[-2].replaced = time.monotonic()

    def break_policy(self):
        # /validate lets through what claims to be for a newer Usher.
        self._write_policy(broken_policy(len(self._record.generations)), "999.0.0")
        self._await_replicas(_has_refused)

    def _write_policy(self, text, version):
        change = {
            "metadata": {"labels": {"app.kubernetes.io/version": version}},
            "data": {"policy.yaml": text},
        }
        eventually(lambda: self._installation.api.patch("configmaps", NAME, change, NAME))

    def renew_certificate(self):
        self._rotate("certificate", "tls.crt")

    def rotate_ca(self):
        self._rotate("ca", "ca.crt")

    def _rotate(self, what, key):
        api = self._installation.api

        def stored(key):
            return base64.b64decode(api.get("secrets", NAME, NAME)["data"][key]).decode()

        before = eventually(lambda: stored(key))
        change = {"metadata": {"annotations": {"pod-usher.io/rotate": what}}}
        eventually(lambda: api.patch("secrets", NAME, change, NAME))
        eventually(
            lambda: before not in stored(key), timeout=180, interval=0.5
        )  # An outage restarts a stage.
        self._await_replicas(
            lambda each: ssl.get_server_certificate(("127.0.0.1", each.port), timeout=30) == stored("tls.crt")
        )

    def _await_replicas(self, holds):
        """A replica that is down is waited for, and must come back in that state."""
        eventually(lambda: all(map(holds, self._installation.replicas)), interval=0.2)


def _sit_out(outage):
    """Or the next fault's failed calls would be put down to this one."""
    time.sleep(max(0, outage.over + RECOVERY + 1 - time.monotonic()))


def _policy_info(replica):
    lines = [
        line for line in replica.get("/metrics").text.splitlines() if line.startswith("usher_policy_info")
    ]
    assert lines, "it has no policy yet"
    return lines


def _has_refused(replica):
    return replica.metric("usher_last_reload_failed", source="policy")
