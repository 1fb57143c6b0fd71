"""What a user does who has `edit` in one namespace. Each flood is a fixed number of calls."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.soak.expectation import BURST, LIMITS, MAX_OVERFLOW_PODS, TENANT, broken_policy
from tests.soak.record import BROKEN_POLICY, UNJUDGED
from tests.soak.work import failure_of, overflow
from tests.support.api import RefusedError
from tests.support.objects import ZUN_LABEL, ZUN_TAINT, pod, policy_configmap, zun_node


class Tenant:
    def __init__(self, site, record):
        self._site, self._record = site, record

    def floods(self):
        return [
            ("Tenant sent large policies", self.send_large_policies),
            ("Tenant sent pods dense with commas", self.send_dense_pods),
            ("Tenant made up owners", self.make_up_owners),
            ("Tenant took the overflow label", self.take_overflow_label),
        ]

    def send_large_policies(self):
        """Any answer will do for the tenant, but the operator's own broken policy must still be refused."""
        rules = (f"- {{name: r{number}, match: {{}}, nodeSelector: {{a: b}}}}\n" for number in range(20_000))
        configmap = policy_configmap("rules:\n" + "".join(rules), "large")  # 1 MB
        with ThreadPoolExecutor(24) as pool:
            calls = [pool.submit(self._refusal, configmap) for _ in range(24)]
            time.sleep(1)
            self._try_a_broken_policy()
        for call in calls:
            call.result()
        self._try_a_broken_policy()

    def _try_a_broken_policy(self):
        site = self._site
        change = {
            "metadata": {"labels": {"app.kubernetes.io/version": None}},
            "data": {"policy.yaml": broken_policy(0)},
        }
        try:
            site.api.patch("configmaps", f"{site.configmap}?dryRun=All", change, site.namespace)
        except (RefusedError, OSError) as error:
            if kind := failure_of(error):
                self._record.miss(kind, str(error))
        else:
            self._record.miss(BROKEN_POLICY, "the operator's broken policy was accepted")

    def send_dense_pods(self):
        dense = pod("dense", ZUN_LABEL, annotations={"note": "," * 250_001}, containers=LIMITS)
        self._expect_denials([dense] * 12)

    def make_up_owners(self):
        on_zun = {
            "nodeName": zun_node()["metadata"]["name"],
            "tolerations": [ZUN_TAINT],
            "containers": LIMITS,
        }
        owned = pod("owned", owner="DaemonSet", **on_zun)
        mirror = pod("mirror", annotations={"kubernetes.io/config.mirror": "made-up"}, **on_zun)
        self._expect_denials([owned, mirror] * 12)

    def take_overflow_label(self):
        """Whether or not its pods are admitted, one of another namespace must still get a place."""
        names = [f"squatter-{number}" for number in range(MAX_OVERFLOW_PODS)]
        spec = {"schedulingGates": [{"name": "example.com/never"}], "tolerations": [ZUN_TAINT]}
        for name in names:
            self._refusal(pod(name, {"pod-usher.io/overflow": "zun"}, **spec), dry_run=False)
        try:
            overflow(self._site, "neighbour", BURST)
        finally:
            for name in names:
                self._site.remove("pods", name, TENANT)

    def _expect_denials(self, pods):
        """These have limits, and would reach Zun."""
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._expect_denial, pods))

    def _expect_denial(self, sent):
        error, name = self._refusal(sent), sent["metadata"]["name"]
        if error is None:
            self._record.miss(UNJUDGED, f"the tenant's pod {name} was admitted with limits")
        elif kind := failure_of(error):
            self._record.miss(kind, f"the tenant's pod {name}: {error}")
        else:
            self._record.outcomes.append("denied")

    def _refusal(self, obj, dry_run=True):
        """The error with which its creation ended, if any."""
        api = self._site.cluster.api_as("developer")
        with api.session:
            try:
                api.create(obj, TENANT, dry_run)
            except (RefusedError, OSError) as error:
                return error
        return None
