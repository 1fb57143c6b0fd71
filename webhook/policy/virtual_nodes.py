"""A virtual node of a valid policy, in the form that the engine reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from webhook.common.globs import Globs
from webhook.common.json import Json
from webhook.policy import models
from webhook.providers import PROVIDERS
from webhook.providers.provider import FailedCheck, Level, Provider
from webhook.scheduling.names import HOSTNAME
from webhook.scheduling.requirements import Requirement
from webhook.scheduling.subject import Subject
from webhook.scheduling.terms import Term
from webhook.scheduling.tolerations import toleration_for


@dataclass(frozen=True, slots=True, eq=False)
class VirtualNode:
    name: str
    provider: Provider
    label: Requirement
    node_names: frozenset[str]
    taints: Sequence[Json]
    tolerations: Sequence[Json]
    checks: Mapping[str, Level]  # every check of its provider
    daemon_sets: str
    allow_daemon_sets: Globs
    max_overflow_pods: int | None
    here: Term  # has its label
    not_here: Term  # lacks its label
    elsewhere: Term  # lacks its label and has none of its names

    def failed_checks(self, pod: Subject, level: Level) -> list[FailedCheck]:
        """Those that the pod fails, of the checks that are set to this level."""
        failures = pod.once(self.provider.failed_checks)
        return [failure.at_level(level) for failure in failures if self.checks[failure.check] == level]


def compile_virtual_node(name: str, model: models.VirtualNode | None) -> VirtualNode:
    model = model or models.VirtualNode.model_validate({})
    provider = PROVIDERS[model.provider]
    label = Requirement.equal(**model.node_label.model_dump()) if model.node_label else provider.node_label
    assert label is not None  # The model has checked that.
    node_names = frozenset(provider.node_names if model.node_names is None else model.node_names)
    taints = provider.taints if model.taints is None else [taint.model_dump() for taint in model.taints]
    not_here = label._replace(operator="NotIn")
    other_names = [
        Requirement("metadata.name", "NotIn", node_names, is_field=True),
        Requirement(HOSTNAME, "NotIn", node_names),
    ]
    return VirtualNode(
        name=name,
        provider=provider,
        label=label,
        node_names=node_names,
        taints=taints,
        tolerations=[toleration_for(taint) for taint in taints],
        checks={check: model.checks.get(check) or default for check, default in provider.checks.items()},
        daemon_sets=model.daemon_sets,
        allow_daemon_sets=Globs(model.allow_daemon_sets),
        max_overflow_pods=model.max_overflow_pods,
        here=Term.of([label]),
        not_here=Term.of([not_here]),
        elsewhere=Term.of([not_here, *other_names]),
    )
