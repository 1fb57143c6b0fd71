"""From the record to a table, and to the reasons why the soak has failed."""

from collections import Counter
from statistics import median

from soak.record import KILLED, RESTARTED

MOST_GROWTH = {"memory": 4, "descriptors": 4}  # MiB, and a count


def judge(record):
    rows, problems = [], list(record.problems)
    outcomes = Counter(record.outcomes)
    rows.append(("Pods stored with the right patch", f"{outcomes['right']:,}"))
    rows.append(("Pods denied as they should be", f"{outcomes['denied']:,}"))
    rows.append(
        ("Pods unmutated / wrongly patched or denied", f"{outcomes['unmutated']} / {outcomes['wrong']}")
    )
    if not (outcomes["right"] and outcomes["denied"] and record.chores):
        problems.append("some of the work was never done")

    for fault, count in sorted(Counter(record.faults).items()):
        rows.append((fault, f"{count} times{_failed_calls(record, fault)}"))
    unexcused = [
        each for each in record.failures if not any(outage.excuses(each) for outage in record.outages)
    ]
    rows.append(("Calls that failed at any other time", str(len(unexcused))))
    problems += [f"a call failed: {each.error}" for each in unexcused]
    slowest = max(record.chores, default=0)
    rows.append(
        ("Nodes labelled and pods overflowed", f"{len(record.chores):,}, the slowest in {slowest:.0f} s")
    )

    for process, samples in record.samples.items():
        # The first quarter is for warming up; the second is compared with the last.
        quarter = len(samples) // 4
        if not quarter:
            problems.append(f"the run was too short to measure the {process}")
            continue
        first, last = samples[quarter : 2 * quarter], samples[-quarter:]
        told = []
        for what, form in (
            ("memory", "{:.1f} to {:.1f} MiB"),
            ("descriptors", "{:.0f} to {:.0f} descriptors"),
        ):
            before, after = (median(getattr(each, what) for each in part) for part in (first, last))
            told.append(form.format(before, after))
            if after - before > MOST_GROWTH[what]:
                problems.append(f"the {process} grew from {told[-1]}")
        rows.append(
            (f"The {process} that lived for {samples[-1].time - samples[0].time:.0f} s", ", ".join(told))
        )
    return rows, problems


def _failed_calls(record, fault):
    if fault not in (KILLED, RESTARTED):
        return ""
    outages = [each for each in record.outages if each.fault == fault]
    delays = [
        each.ended - outage.over for outage in outages for each in record.failures if outage.excuses(each)
    ]
    since = "the kill" if fault == KILLED else "it was back"
    return f"; {len(delays):,} calls failed, none later than {max([0, *delays]):.1f} s after {since}"


def table(heading, rows):
    return "\n".join(f"| {left} | {right} |" for left, right in [(heading, ""), ("---", "---"), *rows])
