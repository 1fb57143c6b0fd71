"""Fuzzing: a good document with wrong types and nulls at any level."""

import copy

from hypothesis import strategies as st

WRONG = [
    None,
    True,
    0,
    -1,
    1.5,
    2**63,
    "",
    "x",
    "\n",
    "é" * 70,
    [],
    [None],
    [[]],
    ["x"],
    [{}],
    {},
    {"x": None},
]
_REMOVED = object()


def _paths(value, path=()):
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, child in children:
        yield (*path, key)
        yield from _paths(child, (*path, key))


def _with(document, path, wrong):
    document = parent = copy.deepcopy(document)
    for key in path[:-1]:
        parent = parent[key]
    if wrong is _REMOVED:
        del parent[path[-1]]
    else:
        parent[path[-1]] = wrong
    return document


def each_damaged(document, values=WRONG):
    """Every field with every wrong value, and removed."""
    return (_with(document, path, wrong) for path in _paths(document) for wrong in (*values, _REMOVED))


def damaged(document):
    return st.builds(
        _with, st.just(document), st.sampled_from(list(_paths(document))), st.sampled_from([*WRONG, _REMOVED])
    )
