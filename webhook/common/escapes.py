"""Characters that JSON and YAML may hold bare, but that a terminal obeys."""

import re

# DEL, the C1 controls, and changes of line or direction.
OBEYED = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escaped(text: str) -> str:
    """Returns JSON or YAML with those characters escaped. It must have them only inside double quotes."""
    return OBEYED.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
