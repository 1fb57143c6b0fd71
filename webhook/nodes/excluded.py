"""The labels of `excludeNodes`."""

from collections.abc import Mapping

from webhook.common.globs import Globs
from webhook.common.names import EXCLUDED_LABEL_PREFIX
from webhook.nodes.change import Change
from webhook.policy.compiled import Policy


def exclusions(policy: Policy) -> dict[str, Globs]:
    """Returns the `excludeNodes` of each rule that is enforced, by the rule's name."""
    return {
        rule.name: rule.exclude_nodes
        for rule in policy.rules
        if rule.exclude_nodes and rule.mode == policy.mode == "Enforce"
    }


def keep_exclusions(change: Change, in_force: Mapping[str, Globs]) -> None:
    """Gives the node a label for each rule that excludes it, and removes those of other rules."""
    node = change.node
    wanted = {EXCLUDED_LABEL_PREFIX + rule for rule, globs in in_force.items() if globs.match(node.name)}
    present = {key for key in node.labels if key.startswith(EXCLUDED_LABEL_PREFIX)}
    for key in wanted | present:
        change.label(key, "true" if key in wanted else None)
