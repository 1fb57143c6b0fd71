import pytest

from tests.pools.site import installed
from tests.support.binaries import NEWEST, OLDEST
from tests.support.control_plane import ControlPlane


@pytest.fixture(scope="package", params=[NEWEST, OLDEST])
def site(request):
    with ControlPlane(request.param) as cluster, installed(cluster) as made:
        yield made
