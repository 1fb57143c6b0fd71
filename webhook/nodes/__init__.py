"""The labels and taints that a node should have. Pure."""
