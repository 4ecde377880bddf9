"""Joining a Ray cluster, or starting one that stays on this machine.

Ray has no options for two of the things done here, so the `ray` extra pins its version.
"""

from __future__ import annotations

import ipaddress
import logging
import os

from ...errors import OptionError

_OBJECT_STORE_BYTES = 256 << 20


def connect(address: str | None, cpus: int) -> None:
    """Call this before anything imports Ray, which reads its environment then."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        # Despite its name, this is what makes 127.0.0.1 the node's address, on Linux too.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Ray's workers would otherwise yield the CPU to every other process.
        os.environ.setdefault("RAY_worker_niceness", "0")

    import ray
    from ray._private import services

    if address is not None:
        try:
            ray.init(address, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise OptionError(f"Cannot join a Ray cluster at {address} (--ray-address): {error}") from None
        return
    # Even with the dashboard and usage statistics off, Ray's API server asks cloud metadata services where
    # it runs, as does the search for TPUs. Serve needs neither.
    services.start_api_server = lambda *_, **__: ("", None)
    ray.init(
        "local",
        num_cpus=cpus,
        resources={"TPU": 0},
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        logging_level=logging.WARNING,
        _node_ip_address="127.0.0.1",
    )


def keep_replica_on_loopback() -> None:
    """After its constructor, a replica opens a gRPC port on every interface, even in a local cluster."""
    import ray
    from ray.serve._private import replica

    if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, "127.0.0.1:0")
