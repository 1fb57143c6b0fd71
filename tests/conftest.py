import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.binaries import NEWEST, OLDEST, UnavailableError
from tests.support.control_plane import ControlPlane

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A test that lacks a dependency is left out, with the reason. In CI it fails."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(UnavailableError) and not os.environ.get("CI"):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1] + 1, f"Left out: {call.excinfo.value}")
    return report


@pytest.fixture(scope="module")
def cluster():
    """The newest control plane, fresh for each test file."""
    with ControlPlane(NEWEST) as control_plane:
        yield control_plane


@pytest.fixture(scope="module", params=[NEWEST, OLDEST])
def each_cluster(request):
    """The newest and the oldest supported control plane, in turn."""
    with ControlPlane(request.param) as control_plane:
        yield control_plane
