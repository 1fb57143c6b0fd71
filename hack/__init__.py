"""The generators behind `make generate`."""

from pathlib import Path

from hack import chart_values, crd, policy_reference


def generated() -> dict[Path, str]:
    """Returns what every generated file should hold."""
    return chart_values.generated() | crd.generated() | policy_reference.generated()
