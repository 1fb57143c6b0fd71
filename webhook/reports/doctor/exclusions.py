"""`excludeHosts` and `excludeNodes` against the nodes that there are."""

from collections.abc import Iterator, Sequence

from webhook.cluster.client import Client
from webhook.policy.compiled import Policy, Rule
from webhook.reports.doctor.findings import Finding, some
from webhook.reports.doctor.policies import Teams
from webhook.scheduling.globs import Globs
from webhook.scheduling.names import HOSTNAME
from webhook.scheduling.nodes import Node


def check_names(policy: Policy, teams: Teams, nodes: Sequence[Node]) -> Iterator[Finding]:
    hosts = {node.labels.get(HOSTNAME) for node in nodes}
    host_of = {node.name: node.labels.get(HOSTNAME) for node in nodes}
    for title, rule in _rules(policy, teams):
        if unknown := [host for host in _excluded_hosts(rule) if host not in hosts]:
            message = f"{title} excludes {some(unknown)}, which no node has as its label {HOSTNAME}"
            remedy = "Correct the names, or remove those of nodes that are gone."
            if named := next((each for each in unknown if host_of.get(each)), None):
                remedy = f"The node {named} has the label {host_of[named]}: write that, or use excludeNodes."
            yield Finding("exclusion-matches-nothing", message, remedy, objects=unknown)
        patterns = rule.exclude_nodes.patterns if rule.exclude_nodes else ()
        if unknown := [
            each for each in patterns if each not in host_of and not any(map(Globs([each]).match, host_of))
        ]:
            message = f"{title} excludes {some(unknown)}, which matches no node's name"
            remedy = "Correct the names, or remove those of nodes that are gone."
            yield Finding("exclusion-matches-nothing", message, remedy, objects=unknown)


async def check_karpenter(client: Client, policy: Policy, teams: Teams) -> list[Finding]:
    titles = [title for title, rule in _rules(policy, teams) if _excluded_hosts(rule)]
    # By its API group, as a cluster that has scaled to nothing has none of its nodes.
    if not titles or await client.find("/apis/karpenter.sh") is None:
        return []
    message = (
        f"Karpenter adds no node for a pod that excludes host names, as by excludeHosts in {some(titles)}"
    )
    remedy = "Use excludeNodes in the cluster's policy instead."
    return [Finding("exclude-hosts-under-karpenter", message, remedy)]


def _rules(policy: Policy, teams: Teams) -> list[tuple[str, Rule]]:
    titled = [(f'rule "{rule.name}"', rule) for rule in policy.rules]
    titled += [
        (f'rule "{rule.name}" of {where}', rule) for where, team in teams.items() for rule in team.rules
    ]
    return [(title, rule) for title, rule in titled if rule.mode != "Disabled"]


def _excluded_hosts(rule: Rule) -> list[str]:
    terms = (
        term for clause in rule.clauses if clause.action == "excludeHosts" for term in clause.alternatives
    )
    return sorted(host for term in terms for each in term.requirements for host in each.values)
