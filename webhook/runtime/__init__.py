"""What the long-running commands share: the live policy, logs, metrics, health."""
