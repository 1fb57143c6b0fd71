"""The pitfalls of a policy's keys outside its rules."""

from collections.abc import Iterator

from webhook.policy.compiled import Policy

Location = tuple[str, ...]

_PREFERRED_PREFIX = "startup-taint.cluster-autoscaler.kubernetes.io/"
# Taints that an autoscaler takes for temporary without being told. The last is Karpenter's.
_TEMPORARY = (_PREFERRED_PREFIX, "ignore-taint.cluster-autoscaler.kubernetes.io/", "readiness.k8s.io/")


def setting_pitfalls(policy: Policy) -> Iterator[tuple[Location, str]]:
    """Yields the path of a key and a warning about it."""
    for init in policy.node_inits.values():
        if init.startup_taint and not init.startup_taint.startswith(_TEMPORARY):
            message = (
                f"no autoscaler knows by itself that the taint {init.startup_taint} is temporary, so one may "
                f"add too many nodes or none. Begin the key with {_PREFERRED_PREFIX} here and on the node "
                "pool, or name it in cluster-autoscaler's --startup-taint or Karpenter's startupTaints"
            )
            yield ("nodeInit", init.name, "startupTaint"), message
    routes = [rule.route for rule in policy.rules if rule.route]
    for virtual in policy.virtual_nodes.values():
        is_overflow = [route.is_overflow for route in routes if route.pool is virtual]
        if virtual.max_overflow_pods is not None and is_overflow and not any(is_overflow):
            message = (
                f'caps nothing: it counts only pods that overflow, and no route to "{virtual.name}" does'
            )
            yield ("virtualNodes", virtual.name, "maxOverflowPods"), message
    if policy.unstable_nodes.max_percent == 0 and any(rule.avoids_unstable_nodes for rule in policy.rules):
        yield ("unstableNodes", "maxShare"), "at 0% no node is marked, so avoidUnstableNodes avoids none"
