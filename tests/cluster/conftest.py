"""Two real Ray nodes and PostgreSQL. Ray needs asyncio, so these tests do not run on trio."""

from functools import partial
from importlib.util import find_spec

import pytest

from cluster import kit
from cluster.nodes import ray_nodes
from retinue_hosts.cluster import Cluster
from support.databases import postgres_server, postgres_url  # noqa: F401


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def nodes():
    if find_spec("ray") is None:
        pytest.skip("the extra `ray` is absent")
    with ray_nodes(2) as nodes:
        yield nodes


@pytest.fixture(scope="session")
def ray_address(nodes):
    return nodes.address


@pytest.fixture
def make_cluster(ray_address, postgres_url, tmp_path):  # noqa: F811
    setup = partial(kit.setup, tmp_path, traps=True)
    return partial(Cluster, store=postgres_url, setup=setup, workers=1, address=ray_address)


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture
def folder(shared_folder):
    for path in shared_folder.iterdir():
        path.unlink()
    return shared_folder


@pytest.fixture(scope="module")
async def cluster(request, ray_address, postgres_server, shared_folder):  # noqa: F811
    """One for the module, as a worker takes seconds to start. The module's OPTIONS apply."""
    options = {"workers": 1, **getattr(request.module, "OPTIONS", {})}
    setup = partial(kit.setup, shared_folder, traps=True)
    async with Cluster(store=postgres_server.new_schema(), setup=setup, **options) as cluster:
        yield cluster
