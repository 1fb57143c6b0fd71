"""The metrics and the log line of each review."""

import logging
from typing import get_args

from prometheus_client import Counter, Histogram

from webhook.placement.decision import MOST_WARNINGS, Decision, Outcome, Reason
from webhook.runtime import logs
from webhook.runtime.live import LivePolicy
from webhook.runtime.metrics import Metrics
from webhook.server.review import Review

log = logging.getLogger(__name__)

PATHS = ("mutate", "validate")
_RESULTS = ("patched", "unchanged", "denied", "error", "malformed", "oversized", "busy", "abandoned")
_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_ALL_TEAMS = "(teams)"  # one series, however many there are


class Recorder:
    """Holds on to its series, since looking one up by its labels costs more than counting."""

    def __init__(self, metrics: Metrics, live: LivePolicy) -> None:
        reviews = metrics.counter("reviews", "Admission reviews, by result.", "path", "result")
        self._reviews = {
            (path, result): reviews.labels(path, result) for path in PATHS for result in _RESULTS
        }
        durations = Histogram(
            "usher_review_duration_seconds",
            "From a review's headers to its answer.",
            ["path"],
            buckets=_BUCKETS,
            registry=metrics.registry,
        )
        self._durations = {path: durations.labels(path) for path in PATHS}
        warnings = metrics.counter("warnings", "Warnings sent to clients.", "reason")
        self._warnings = {reason: warnings.labels(reason) for reason in get_args(Reason)}
        self._all_outcomes = metrics.counter("rule_outcomes", "What rules did to pods.", "rule", "outcome")
        self._outcomes: dict[tuple[str, Outcome], Counter] = {}
        self._guarded = metrics.counter(
            "guard_outcomes", "Pods that were kept off a pool, or denied for it.", "pool", "outcome"
        )
        self._guarded_pools: set[str] = set()
        self._live = live
        live.listeners.append(self._follow_pools)
        live.listeners.append(self._forget_old_rules)

    def count(self, path: str, result: str, seconds: float) -> None:
        self._reviews[path, result].inc()
        self._durations[path].observe(seconds)

    def decided(self, path: str, review: Review, decision: Decision, seconds: float) -> None:
        result = "denied" if decision.denial else "patched" if decision.patch else "unchanged"
        self.count(path, result, seconds)
        by_outcome: dict[str, list[str]] = {}
        for rule, outcome in decision.outcomes:
            by_outcome.setdefault(outcome, []).append(rule.name)
            key = (_ALL_TEAMS if rule.is_team_rule else rule.name, outcome)
            if key not in self._outcomes:
                self._outcomes[key] = self._all_outcomes.labels(*key)
            self._outcomes[key].inc()
        for pool, outcome in decision.guarded:
            if pool.name in self._guarded_pools:  # The policy may have changed during the review.
                self._guarded.labels(pool.name, outcome).inc()
        for warning in decision.warnings:
            self._warnings[warning.reason].inc()
        is_routine = result == "unchanged" and not decision.warnings
        level = logging.DEBUG if is_routine else logging.WARNING if decision.denial else logging.INFO
        if log.isEnabledFor(level):
            facts = {"path": path, "result": result, **review.facts(), **by_outcome}
            if decision.warnings:
                facts["warnings"] = [warning.text for warning in decision.warnings[:MOST_WARNINGS]]
            if decision.denial:
                facts["denial"] = decision.denial
            logs.write("debug" if is_routine else "warning" if decision.denial else "info", "review", facts)

    def _follow_pools(self) -> None:
        """Starts each series at 0, as one that first appears at 1 would show no increase."""
        names = {pool.name for pool in (self._live.policy.guarded_pools if self._live.policy else ())}
        for outcome in ("applied", "denied"):
            for name in names:
                self._guarded.labels(name, outcome)
            for name in self._guarded_pools - names:
                self._guarded.remove(name, outcome)
        self._guarded_pools = names

    def _forget_old_rules(self) -> None:
        names = {_ALL_TEAMS, *(rule.name for rule in (self._live.policy.rules if self._live.policy else ()))}
        for key in [key for key in self._outcomes if key[0] not in names]:
            self._all_outcomes.remove(*key)
            del self._outcomes[key]
