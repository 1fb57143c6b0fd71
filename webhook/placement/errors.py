"""Why the engine cannot apply a rule."""


class ConflictError(Exception):
    """The rule would leave the pod no node. The message names the clash."""


class NamespaceUnknownError(Exception):
    """The decision hangs on the labels of a namespace, and they were not given."""
