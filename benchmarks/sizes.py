"""How the cost grows with the pod and the policy."""

import gc
import statistics
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

from benchmarks import samples
from benchmarks.figures import TIMES, Figure, microseconds
from benchmarks.load import Load, admitted, cpu, cpu_ratio, interleaved
from benchmarks.processes import serving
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
    with serving(samples.ONE_RULE) as usher:
        rounds = interleaved({"small": Load(usher, small), "large": Load(usher, large)}, 7, 0.5)
    yield compared("A pod of ten times the size: CPU", rounds["large"], rounds["small"], 10)

    def peak(review):
        body, policy = samples.compact(review), default_policy()
        return _peak_bytes(lambda: place_pod(policy, Review(body).object, Namespace("shop")))

    yield Figure("A pod of ten times the size: memory", peak(large) / peak(small), TIMES, 10)


def _policies():
    small, large = (samples.policy_sized(size).encode() for size in (MAX_POLICY // 10, MAX_POLICY))

    def seconds(text):
        gc.collect()
        gc.disable()  # The collector would also visit all that the benchmark holds.
        began = time.process_time()
        load_file(text, "policy")
        gc.enable()
        return time.process_time() - began

    pairs = [(seconds(large), statistics.mean(seconds(small) for _ in range(10))) for _ in range(5)]
    ratio, slowest = statistics.median(a / b for a, b in pairs), statistics.median(a for a, _ in pairs)
    what = "A policy of ten times the size"
    yield Figure(f"{what}: time to load", ratio, TIMES, 10, f"{slowest:.1f} s for 1 MiB")
    peaks = [_peak_bytes(lambda text=text: load_file(text, "policy")) for text in (large, small)]
    yield Figure(f"{what}: memory to load", peaks[0] / peaks[1], TIMES, 10, f"{peaks[0] / 1e6:.0f} MB")


def _reloads():
    longest = 0
    with serving(samples.ONE_RULE) as usher, ThreadPoolExecutor(1) as thread:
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
