"""How the cost grows with the pod and the policy."""

import gc
import statistics
import tempfile
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

from benchmarks import samples
from benchmarks.figures import TIMES, Figure, microseconds
from benchmarks.load import Load, admitted, cpu, cpu_ratio, interleaved
from benchmarks.processes import peak_mebibytes, run_command, serving
from tests.support.binaries import NEWEST
from tests.support.control_plane import ControlPlane
from tests.support.objects import namespace
from tests.support.waiting import eventually
from webhook.placement.decision import Namespace
from webhook.placement.engine import place_pod
from webhook.policy.load import MAX_POLICY, default_policy, load_file
from webhook.server.review import Review


def measure():
    yield from _pods()
    yield from _policies()
    yield _reloads()


def _pods():
    small, large = samples.review(), samples.large_review(10)
    with serving(samples.ONE_RULE) as one, serving(samples.ONE_RULE) as other:
        rounds = interleaved({"small": Load(one, small), "large": Load(other, large)}, 7, 0.5)
        memory = peak_mebibytes(other.process) / peak_mebibytes(one.process)
    yield compared("A pod of ten times the size: CPU", rounds["large"], rounds["small"], 10)

    def peak(review):
        body, policy = samples.compact(review), default_policy()
        return _peak_bytes(lambda: place_pod(policy, Review(body).object, Namespace("shop")))

    detail = f"what one review allocates: {peak(large) / peak(small):.1f}{TIMES}"
    yield Figure("A pod of ten times the size: the replica's memory", memory, TIMES, 10, detail)


def _policies():
    small, large = (samples.policy_sized(size).encode() for size in (MAX_POLICY // 10, MAX_POLICY))

    def seconds(text):
        gc.collect()
        gc.disable()  # The collector would also visit all that the benchmark holds.
        began = time.process_time()
        load_file(text, "policy")
        gc.enable()
        return time.process_time() - began

    def check(text):
        with tempfile.NamedTemporaryFile() as file:
            file.write(text)
            file.flush()
            return run_command("check", file.name)

    # The process as a user meets it, and beside it the loading alone, without the cost of starting.
    runs = [(check(large), check(small)) for _ in range(3)]
    what, first = "A policy of ten times the size", runs[0][0]
    alone = statistics.median(
        seconds(large) / statistics.mean(seconds(small) for _ in range(10)) for _ in range(3)
    )
    ratio = statistics.median(a.seconds / b.seconds for a, b in runs)
    detail = f"{first.seconds:.1f} s for 1 MiB; loading alone: {alone:.1f}{TIMES}"
    yield Figure(f"{what}: time of `usher check`", ratio, TIMES, 10, detail)
    peaks = [_peak_bytes(lambda text=text: load_file(text, "policy")) for text in (large, small)]
    detail = f"{first.mebibytes:.0f} MiB; loading alone: {peaks[0] / peaks[1]:.1f}{TIMES}"
    yield Figure(f"{what}: its memory", first.mebibytes / runs[0][1].mebibytes, TIMES, 10, detail)


def _reloads():
    longest = 0
    with (
        ControlPlane(NEWEST) as cluster,
        serving(samples.ONE_RULE, "--kubeconfig", cluster.kubeconfig) as usher,
        ThreadPoolExecutor(1) as thread,
    ):
        cluster.api.create(namespace("shop"))
        expected = admitted(usher, samples.review())[0]

        def reload(text):
            def loads():
                return usher.metric("usher_reloads_total", source="policy", result="success")

            before = loads()
            usher.policy_file.write_text(text)
            eventually(lambda: loads() > before, 120, 0.5)

        for text in (
            samples.policy_sized(MAX_POLICY),
            samples.policy_of_aliases(),
            samples.policy_of_one_list(),
        ):
            for version in range(2):  # The second one also frees the first.
                done = thread.submit(reload, f"{text}# {version}\n")
                taken = Load(usher, samples.review()).run_while(lambda done=done: not done.done(), 1, 0.002)
                done.result()
                longest = max(longest, *taken.latencies)
            assert admitted(usher, samples.review())[0] == expected
    return Figure("The slowest review while 1 MiB policies reload", longest * 1e3, "ms", 100)


def compared(what, rounds, others, most):
    return Figure(what, cpu_ratio(rounds, others), TIMES, most, microseconds(cpu(rounds), cpu(others)))


def _peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
