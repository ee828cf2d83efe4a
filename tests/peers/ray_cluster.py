"""Runs a Ray cluster of two nodes on loopback, until standard input closes."""

import sys
from pathlib import Path

from ray.cluster_utils import Cluster

NODE = {"num_cpus": 2, "node_ip_address": "127.0.0.1", "include_dashboard": False}

cluster = Cluster(initialize_head=True, head_node_args=NODE | {"temp_dir": sys.argv[1]})
try:
    cluster.add_node(**NODE)
    cluster.wait_for_nodes()
    Path("address.partial").write_text(cluster.address)
    Path("address.partial").rename("address")
    sys.stdin.read()
finally:
    cluster.shutdown()
