"""From a compiled policy and an object to a decision. Pure."""
