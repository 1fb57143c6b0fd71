"""The leader-elected controllers."""
