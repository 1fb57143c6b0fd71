"""Validated models to their compiled form."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from webhook.policy import compiled, models, pod_models
from webhook.policy.compiled import NAMESPACE_VARIABLE, Clause
from webhook.policy.index import Index
from webhook.policy.matchers import Matcher
from webhook.providers import zun
from webhook.scheduling import names
from webhook.scheduling.globs import Globs
from webhook.scheduling.names import Json
from webhook.scheduling.requirements import Requirement
from webhook.scheduling.systems import os_requirements
from webhook.scheduling.terms import Term
from webhook.scheduling.tolerations import toleration_for

S = TypeVar("S")
T = TypeVar("T")


def compile_policy(model: models.Policy, text: str, rule_lines: Sequence[int]) -> compiled.Policy:
    nodes = {name: _virtual_node(name, node) for name, node in model.virtual_nodes.items()}
    compiler = RuleCompiler()
    rules = [compiler.cluster_rule(*each, nodes) for each in zip(model.rules, rule_lines, strict=True)]
    enabled = {position: rule for position, rule in enumerate(rules) if rule.mode != "Disabled"}
    matcher_lists = {id(each): each for rule in enabled.values() for each in (rule.match, rule.except_)}
    unstable = model.unstable_nodes or models.UnstableNodes.model_validate({})
    return compiled.Policy(
        text=text,
        hash=hashlib.sha256(text.encode()).hexdigest()[:12],
        mode=model.mode,
        virtual_nodes=nodes,
        guarded_nodes=[node for node in nodes.values() if node.checks],
        node_inits={
            name: compiled.NodeInit(
                name, init.daemon_set.namespace, init.daemon_set.name, init.track, init.startup_taint
            )
            for name, init in model.node_init.items()
        },
        unstable_nodes=compiled.UnstableNodes(
            unstable.flaps, unstable.within, unstable.clear_after, unstable.max_share
        ),
        marks_unstable_nodes=model.unstable_nodes is not None
        or any(rule.avoids_unstable_nodes for rule in enabled.values()),
        rules=rules,
        index=Index((position, rule.match) for position, rule in enabled.items()),
        needs_namespace_labels=any(
            matcher.needs_namespace_labels for matchers in matcher_lists.values() for matcher in matchers
        ),
    )


def _virtual_node(name: str, model: models.VirtualNode | None) -> compiled.VirtualNode:
    model = model or models.VirtualNode.model_validate({})
    is_zun = model.provider == "Zun"
    label = Requirement.equal(**(model.node_label.model_dump() if model.node_label else zun.NODE_LABEL))
    node_names = frozenset([zun.NODE_NAME] if is_zun and model.node_names is None else model.node_names or ())
    taints = [zun.TAINT] if is_zun and model.taints is None else [t.model_dump() for t in model.taints or ()]
    not_here = label._replace(operator="NotIn")
    other_names = [Requirement("metadata.name", "NotIn", node_names, is_field=True)]
    other_names.append(Requirement(names.HOSTNAME, "NotIn", node_names))
    return compiled.VirtualNode(
        name=name,
        provider=model.provider,
        label=label,
        node_names=node_names,
        taints=taints,
        tolerations=[toleration_for(taint) for taint in taints],
        checks=zun.CHECKS | {check: level for check, level in model.checks.items() if level}
        if is_zun
        else {},
        daemon_sets=model.daemon_sets,
        allow_daemon_sets=Globs(model.allow_daemon_sets),
        max_overflow_pods=model.max_overflow_pods,
        here=Term.of([label]),
        not_here=Term.of([not_here]),
        elsewhere=Term.of([not_here, *other_names]),
    )


class RuleCompiler:
    """What an alias repeats is compiled once and shared. The models must outlive the compiler."""

    def __init__(self) -> None:
        self._made: dict[tuple[object, int], Any] = {}

    def _once(self, make: Callable[[S], T], source: S) -> T:
        key = (make, id(source))
        if key not in self._made:
            self._made[key] = make(source)
        result: T = self._made[key]
        return result

    def cluster_rule(
        self, model: models.Rule, line: int, nodes: Mapping[str, compiled.VirtualNode]
    ) -> compiled.Rule:
        rule = replace(self.rule(model, model.match, model.except_), line=line)
        if route := model.route:
            rule = replace(rule, route=compiled.Route(nodes[route.to], route.when == "Overflow", route.after))
        if model.exclude_nodes:
            unlabelled = Requirement(names.EXCLUDED_LABEL_PREFIX + model.name, "DoesNotExist")
            globs = self._once(Globs, model.exclude_nodes)
            clause = _clause("excludeNodes", [unlabelled])._replace(exclude_nodes=globs)
            rule = replace(rule, clauses=[*rule.clauses, clause], exclude_nodes=globs)
        return rule

    def rule(
        self,
        model: models.BaseRule,
        match: Sequence[models.TeamMatcher],
        except_: Sequence[models.TeamMatcher],
    ) -> compiled.Rule:
        clauses: list[Clause] = []
        affinity = model.node_affinity
        if model.exclude_hosts:
            clauses.append(self._once(_hosts_clause, model.exclude_hosts))
        if model.node_selector:
            clauses.append(self._once(_selector_clause, model.node_selector))
        if affinity and affinity.required:
            clauses.append(self._once(self._affinity_clause, affinity.required))
        if model.require_node_init:
            clauses.append(self._once(_init_clause, model.require_node_init))
        if model.avoid_unstable_nodes:
            clauses.append(_STABLE)
        return compiled.Rule(
            name=model.name,
            line=None,
            mode=model.mode,
            skips_on_conflict=model.on_conflict == "Skip",
            match=self._once(self._matchers, match),
            except_=self._once(self._matchers, except_) if except_ else (),
            tolerations=self._once(_tolerations, model.tolerations) if model.tolerations else (),
            clauses=tuple(clauses),
            preferred=self._once(self._preferred, affinity.preferred) if affinity else (),
            node_inits=model.require_node_init or (),
            avoids_unstable_nodes=model.avoid_unstable_nodes,
        )

    def _matchers(self, matchers: Sequence[models.TeamMatcher]) -> Sequence[Matcher]:
        return tuple(map(self._matcher, matchers))

    def _matcher(self, model: models.TeamMatcher) -> Matcher:
        lists = {
            "namespaces": getattr(model, "namespaces", None),
            "serviceAccounts": model.service_accounts,
            "ownerKinds": model.owner_kinds,
            "requests": model.requests,
            "images": model.images,
        }
        globs = (
            (field, self._once(_kind_globs if field == "ownerKinds" else Globs, entries))
            for field, entries in lists.items()
            if entries is not None
        )
        return Matcher(
            tuple(globs),
            self._once(self._selector, model.pod_selector),
            self._once(self._selector, getattr(model, "namespace_selector", None)),
        )

    def _selector(self, model: pod_models.LabelSelector | None) -> Sequence[Requirement]:
        if model is None:
            return ()
        labels = (Requirement.equal(key, value) for key, value in model.match_labels.items())
        return (*labels, *map(self._requirement, model.match_expressions))

    def _requirement(
        self, model: pod_models.LabelExpression | pod_models.NodeExpression | pod_models.NodeField
    ) -> Requirement:
        values: frozenset[str] = self._once(frozenset, model.values)
        return Requirement(model.key, model.operator, values, isinstance(model, pod_models.NodeField))

    def _term(self, model: pod_models.NodeSelectorTerm) -> Term:
        return Term.of(
            [*map(self._requirement, model.match_expressions), *map(self._requirement, model.match_fields)]
        )

    def _affinity_clause(self, terms: list[pod_models.NodeSelectorTerm]) -> Clause:
        return _alternatives("nodeAffinity", tuple(map(self._term, terms)))

    def _preferred(self, terms: list[pod_models.PreferredTerm]) -> Sequence[Json]:
        return tuple({"weight": each.weight, "preference": self._term(each.preference).raw} for each in terms)


def _kind_globs(kinds: Iterable[str]) -> Globs:
    return Globs(kind.lower() for kind in kinds)


def _tolerations(tolerations: list[pod_models.Toleration]) -> Sequence[Json]:
    return tuple(each.model_dump(by_alias=True, exclude_defaults=True) for each in tolerations)


def _alternatives(action: str, terms: Sequence[Term]) -> Clause:
    uses_namespace = any(NAMESPACE_VARIABLE in each.values for term in terms for each in term.requirements)
    return Clause(action, terms, uses_namespace, names_os=any(map(os_requirements, terms)))


def _clause(action: str, requirements: Iterable[Requirement]) -> Clause:
    return _alternatives(action, (Term.of(requirements),))


def _hosts_clause(hosts: list[str]) -> Clause:
    return _clause("excludeHosts", [Requirement(names.HOSTNAME, "NotIn", frozenset(hosts))])


def _selector_clause(labels: dict[str, str]) -> Clause:
    return _clause("nodeSelector", (Requirement.equal(key, value) for key, value in labels.items()))


def _init_clause(inits: list[str]) -> Clause:
    done = (Requirement.equal(names.INIT_LABEL_PREFIX + name, names.INIT_DONE) for name in inits)
    return _clause("requireNodeInit", done)


_STABLE = _clause("avoidUnstableNodes", [Requirement(names.UNSTABLE_LABEL, "DoesNotExist")])
