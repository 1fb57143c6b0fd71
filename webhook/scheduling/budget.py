"""A bound on the work of one review, counted and not timed, so that every replica decides alike."""

# One step takes about 0.1 µs, and an ordinary review needs a few hundred.
CLUSTER_STEPS = 2_000_000
TEAM_STEPS = 250_000


class TooComplexError(Exception):
    """A stated limit was passed. The message says which."""


class Budget:
    __slots__ = ("steps",)

    def __init__(self, steps: int = CLUSTER_STEPS) -> None:
        self.steps = steps

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise TooComplexError("its globs and terms take too much work for this pod; use fewer")
