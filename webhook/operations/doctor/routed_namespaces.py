"""Namespaces in which a rule cannot work: left out by the registration, or set up so that Zun fails."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from webhook.cluster.client import Client
from webhook.common.json import Json
from webhook.operations.doctor.findings import CannotCheckError, DoctorFinding, some
from webhook.operations.doctor.rules import may_match, routes_to
from webhook.operations.doctor.survey import Pods
from webhook.operations.installation import list_all
from webhook.operations.lookups import read_service_links
from webhook.policy.compiled import Policy
from webhook.policy.pools import Pool
from webhook.policy.rules import Rule
from webhook.scheduling.coverage import Coverage
from webhook.scheduling.nodes import Nodes
from webhook.scheduling.subject import Subject

_PLAIN_SPEC = {"containers": [{"name": "main", "image": "nginx"}]}


class Target(NamedTuple):
    """A virtual node that exists and has checks, with the rules and namespaces that send pods to it."""

    virtual: Pool
    rules: Sequence[Rule]
    namespaces: set[str]


def targets(policy: Policy, nodes: Nodes, namespaces: Sequence[Json]) -> list[Target]:
    found = []
    for virtual in policy.guarded_pools:
        rules = routes_to(policy, virtual)
        if rules and any(policy.is_node_of(virtual, node) for node in nodes.values()):
            reached = (
                namespace for namespace in namespaces if any(may_match(rule, namespace) for rule in rules)
            )
            found.append(Target(virtual, rules, {namespace["metadata"]["name"] for namespace in reached}))
    return found


def check_reach(policy: Policy, namespaces: Sequence[Json], coverage: Coverage) -> Iterator[DoctorFinding]:
    """Yields a finding for each rule whose namespaces the API server never asks Usher about."""
    covered = [namespace for namespace in namespaces if coverage.has_namespace(namespace)]
    left_out = [namespace for namespace in namespaces if not coverage.has_namespace(namespace)]
    for rule in policy.rules:
        names = [namespace["metadata"]["name"] for namespace in left_out if may_match(rule, namespace)]
        if rule.mode != "Disabled" and names and not any(may_match(rule, namespace) for namespace in covered):
            message = f'rule "{rule.name}" sees no pod: the registration leaves out {some(names)}'
            remedy = (
                "Write its placement into those workloads themselves, or see the chart values "
                "webhook.excludeNamespaces and webhook.namespaceSelector. Usher's own is always left out."
            )
            yield DoctorFinding("rule-not-reached", message, remedy, objects=names)


async def check_limit_ranges(client: Client, targets: Sequence[Target]) -> list[DoctorFinding]:
    limit_ranges = await list_all(client, "/api/v1/limitranges") if targets else []
    forcing = [limit_range["metadata"] for limit_range in limit_ranges if _forces_limits(limit_range)]
    found = []
    for virtual, _, namespaces in targets:
        if virtual.checks["limits"] == "Ignore":
            continue
        in_the_way = (metadata for metadata in forcing if metadata["namespace"] in namespaces)
        if names := [f"{metadata['namespace']}/{metadata['name']}" for metadata in in_the_way]:
            is_denied = virtual.checks["limits"] == "Deny"
            effect = f"none can go to {virtual.name}" if is_denied else "one that is routed crashes Zun"
            message = f"the LimitRange {some(names)} makes every pod have limits, so {effect}"
            remedy = (
                "Leave the namespace out of the rules that route, and run routed pods in another. "
                "Removing `default` and `max` works too, but lifts them for every pod of the namespace."
            )
            found.append(DoctorFinding("limit-range", message, remedy, objects=names))
    return found


def _forces_limits(limit_range: Json) -> bool:
    return any(
        limit["type"] in ("Container", "Pod") and (limit.get("default") or limit.get("max"))
        for limit in limit_range["spec"].get("limits") or ()
    )


async def check_service_links(
    client: Client, policy: Policy, targets: Sequence[Target], pods: Pods
) -> list[DoctorFinding]:
    if not targets:
        return []
    links = await read_service_links(client, policy)
    if links.not_judged:
        raise CannotCheckError(links.not_judged)
    found = []
    for target in targets:
        for namespace in sorted(target.namespaces):
            size = links.by_namespace.get(namespace, 0)
            if _is_too_much(size, target.virtual) and not _has_links_off(namespace, target.rules, pods):
                message = (
                    f"the Services of {namespace} add {size // 1024} KiB of variables to each container, and "
                    f"Zun takes 64, so pods routed to {target.virtual.name} cannot start"
                )
                remedy = (
                    "Set enableServiceLinks: false in the routed pods that do not read those variables, "
                    "or leave the namespace out of the rules that route."
                )
                found.append(DoctorFinding("service-links", message, remedy, objects=[namespace]))
    return found


def _is_too_much(link_bytes: int, virtual: Pool) -> bool:
    """Whether even a pod with no variables of its own fails a check that is not ignored."""
    failed = virtual.provider.run_checks(Subject({"spec": _PLAIN_SPEC}, "default", service_links=link_bytes))
    about_links = (finding for finding in failed if finding.field == "spec.enableServiceLinks")
    return any(virtual.checks[finding.check] != "Ignore" for finding in about_links)


def _has_links_off(namespace: str, rules: Sequence[Rule], pods: Pods) -> bool:
    """Whether these rules have placed pods in the namespace, and none of them takes service links."""
    placed = [(namespace, rule.name) for rule in rules if (namespace, rule.name) in pods.takes_links]
    return bool(placed) and not any(pods.takes_links[key] for key in placed)
