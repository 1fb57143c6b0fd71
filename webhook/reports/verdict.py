"""Whether a file of rules is valid: a policy, PlacementPolicies, or manifests with both."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from webhook.policy import teams
from webhook.policy.compiled import Policy, Rule
from webhook.policy.documents import Seq, decode
from webhook.policy.load import default_policy, load_file, policy_data
from webhook.policy.mistakes import InvalidError, Mistake
from webhook.reports.manifests import Manifest, read_manifests
from webhook.reports.pitfalls import pitfalls
from webhook.scheduling.names import is_dns_subdomain
from webhook.scheduling.pods import EMPTY
from webhook.scheduling.text import quoted

_NAMES_THE_KIND = re.compile(rf"""^[^#\r\n]*\bkind["']?\s*:\s*["']?{teams.KIND}""", re.MULTILINE)
_API_VERSION = f"{teams.GROUP}/{teams.VERSION}"


class Verdict(NamedTuple):
    policy: Policy | None  # None if the file holds only PlacementPolicies
    rules: int
    warnings: list[Mistake]


def judge_file(data: bytes, source: str, cluster_policy: Policy | None, namespace: str) -> Verdict:
    """Raises InvalidError with every mistake."""
    text = decode(data, source, errors="replace").replace("\r", "\n")
    manifests = read_manifests(data, source) if _NAMES_THE_KIND.search(text) else []
    of_teams = [each for each in manifests if each.object["kind"] == teams.KIND]
    has_policy = any(each.object["kind"] == "ConfigMap" and policy_data(each.object) for each in manifests)
    policy = load_file(data, source) if has_policy or not of_teams else None
    own = policy.rules if policy else ()
    places = {rule: Mistake(rule.line, f"rules[{index}]", "") for index, rule in enumerate(own)}
    warnings = [places[rule]._replace(message=message) for rule, message in pitfalls(own)]
    base = policy or cluster_policy or default_policy()
    by_namespace: dict[str, list[Manifest]] = {}
    for each in of_teams:
        name = (each.object.get("metadata") or EMPTY).get("namespace") or namespace
        by_namespace.setdefault(name, []).append(each)
    mistakes: list[Mistake] = []
    for name, objects in by_namespace.items():
        rules = _team_rules(objects, base, places, mistakes)
        warnings += [
            places[rule]._replace(message=message)
            for rule, message in pitfalls([*rules, *base.rules], name)
            if rule.is_team_rule
        ]
    if mistakes:
        hint = "; give the cluster's policy with -p" if base is default_policy() else ""
        raise InvalidError(source, [_hinted(each, hint) for each in mistakes])
    return Verdict(policy, len(places), sorted(warnings, key=lambda each: each.line or 0))


def _team_rules(
    objects: list[Manifest], policy: Policy, places: dict[Rule, Mistake], mistakes: list[Mistake]
) -> list[Rule]:
    """Of one namespace. Adds to `places` and `mistakes`."""
    compiled: dict[str, teams.TeamPolicy] = {}
    lines = {}
    for manifest in objects:
        each = teams.compile_team_policy(manifest.written, policy, manifest.source)
        mistakes += [
            *_of_the_envelope(manifest, each.name in compiled),
            *(each.error.mistakes if each.error else ()),
        ]
        compiled[each.name], lines[each.name] = each, manifest.line
        for index, rule in enumerate(each.rules):
            written = manifest.written["spec"]["rules"]
            places[rule] = Mistake(
                written.lines[index] if isinstance(written, Seq) else None, f"spec.rules[{index}]", ""
            )
    combined = teams.combine(each for each in compiled.values() if not each.error)
    mistakes += [Mistake(lines[name], "spec", problem.message) for name, problem in combined.problems.items()]
    return list(combined.rules)


def _of_the_envelope(manifest: Manifest, is_repeated: bool) -> Iterator[Mistake]:
    name = (manifest.object.get("metadata") or EMPTY).get("name") or ""
    if manifest.object.get("apiVersion") != _API_VERSION:
        yield Mistake(manifest.line, "apiVersion", f"must be {_API_VERSION}")
    if not is_dns_subdomain(name):
        yield Mistake(manifest.line, "metadata.name", f"{quoted(name)} is not a DNS name in lower case")
    elif is_repeated:
        yield Mistake(manifest.line, "metadata.name", f"an earlier object is named {quoted(name)} too")


def _hinted(mistake: Mistake, hint: str) -> Mistake:
    return mistake._replace(message=mistake.message + hint) if "requireNodeInit[" in mistake.key else mistake
