"""Real Ray nodes on loopback, which contact nothing else."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from retinue_hosts.cluster.local_ray import silence


def add_node(nodes):
    return nodes.add_node(
        node_ip_address="127.0.0.1", include_dashboard=False, resources={"TPU": 0}
    )


@contextmanager
def ray_nodes(count):
    """Connects this process to a new Ray, and yields its `cluster_utils.Cluster`."""
    assert "ray" not in sys.modules, "Ray reads its settings on import"
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    variables = {"PYTHONPATH": path, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    with TemporaryDirectory(prefix="ray-") as home, patch.dict(os.environ, variables):
        os.environ["RAY_TMPDIR"] = home
        sink = silence(Path(home))
        import ray
        from ray.cluster_utils import Cluster

        nodes = Cluster()
        try:
            for _ in range(count):
                add_node(nodes)
            ray.init(nodes.address, logging_level="error")
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()
            sink.shutdown()
            sink.server_close()
