"""What a virtual node can run. Pure."""
