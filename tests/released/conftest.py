from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.released import extract


class Released(NamedTuple):
    source: Path
    program: Path
    chart: Path


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The released commit, installed beside today's code."""
    source = tmp_path_factory.mktemp("released")
    return Released(source, extract(source), source / "charts" / "pod-usher")
