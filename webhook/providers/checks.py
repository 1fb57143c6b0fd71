"""What a compatibility check is, and how it words what it finds."""

from typing import Literal, NamedTuple

Level = Literal["Deny", "Warn", "Ignore"]


class Finding(NamedTuple):
    check: str
    field: str
    effect: str  # what the provider would do with the field
    remedy: str = "remove it"

    def __str__(self) -> str:
        return f"[{self.check}] {self.field}: {self.effect}; {self.remedy}"
