"""Starts two Ray nodes with an NPU each, and prints the address. Kills the second at a line of input."""

import os
import sys

from ray.cluster_utils import Cluster

cluster = Cluster()
node = {"num_cpus": 1, "resources": {"NPU": 1}, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
os.environ["NODE"] = "head"
cluster.add_node(**node, include_dashboard=False)
os.environ["NODE"] = "second"
second = cluster.add_node(**node)
print("address", cluster.address, flush=True)
if sys.stdin.readline():
    cluster.remove_node(second, allow_graceful=False)
    sys.stdin.read()
cluster.shutdown()
