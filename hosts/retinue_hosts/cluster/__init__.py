"""Agents on many processes and machines, with Ray. Provisional. See docs/scaling.md."""

from .cluster import Cluster
from .equipment import Setup
from .errors import ClusterError
from .handle import RemoteAgent
from .protocol import WorkerStatus
from .stream import RemoteStream
from .subscriptions import RemoteSubscription

__all__ = [
    "Cluster",
    "ClusterError",
    "RemoteAgent",
    "RemoteStream",
    "RemoteSubscription",
    "Setup",
    "WorkerStatus",
]
