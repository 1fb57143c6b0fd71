"""What a compatibility check is, and how it words what it finds."""

from typing import Literal, NamedTuple

Level = Literal["Deny", "Warn", "Ignore"]


class Finding(NamedTuple):
    check: str
    field: str
    effect: str  # what the provider would do with the field
    remedy: str = "remove it"
    can_be_waived: bool = False  # The pod would run, only without what the field asks for.

    def at_level(self, level: Level) -> "Finding":
        if self.can_be_waived and level == "Deny":
            return self._replace(remedy=f"{self.remedy}, or set the check to Warn")
        return self

    def __str__(self) -> str:
        return f"[{self.check}] {self.field}: {self.effect}; {self.remedy}"
