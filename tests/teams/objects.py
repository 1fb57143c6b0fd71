from pathlib import Path

from tests.support.engine import rule

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "teams"


def team_policy(name, *rules, **beside_spec):
    return {
        "apiVersion": "pod-usher.io/v1alpha1",
        "kind": "PlacementPolicy",
        "metadata": {"name": name},
        "spec": {"rules": list(rules)},
        **beside_spec,
    }


def rules(count, **fields):
    return [rule(f"r{number}", **fields) for number in range(count)]
