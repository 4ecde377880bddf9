"""A Ray cluster of several nodes on loopback, each with one CPU but for the head, which has none.

It is set up as `tank serve` sets up its own, so nothing asks for cloud metadata.
"""

import contextlib
import os
import subprocess
import sys

#: A process that joins the cluster needs these too.
ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a-test"}


@contextlib.contextmanager
def cluster(nodes, env):
    """Yields its address, the process that owns its nodes, and the environment in which to join it."""
    command, env = [sys.executable, __file__, str(nodes)], env | ENVIRONMENT
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
    ) as owner:
        address = owner.stdout.readline().strip()
        assert address, "the cluster did not start"
        yield address, owner, env


def main():
    from tank_runtime.server.cluster import connection

    # Ray takes half a minute by default to give up on a node.
    os.environ |= {"RAY_health_check_period_ms": "500", "RAY_health_check_failure_threshold": "4"}
    connection.connect(None, 0)

    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    address = ray.get_runtime_context().gcs_address
    for _ in range(int(sys.argv[1])):
        settings = RayParams(
            gcs_address=address, node_ip_address="127.0.0.1", num_cpus=1, num_gpus=0, resources={"TPU": 0},
            object_store_memory=80 << 20, min_worker_port=0, max_worker_port=0, node_manager_port=0,
            dashboard_agent_listen_port=None, include_dashboard=False, include_log_monitor=False,
        )  # fmt: skip
        Node(settings, head=False)
    print(address, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
