"""Runs code on two replicas, in new processes: the devices are fixed once TensorFlow has run."""

import json
import socket
import textwrap
from concurrent.futures import ThreadPoolExecutor

from processes import run_forked

_MIRRORED = """
import tensorflow as tf

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
"""
_WORKER = """
import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
assert strategy.num_replicas_in_sync == 2
"""


def on_mirrored(code):
    """`code` finds `tf` and `strategy` defined."""
    return run_forked(_MIRRORED + textwrap.dedent(code))


def on_two_workers(code):
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (one, two)]}

    def worker(index):
        config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
        return run_forked(_WORKER + textwrap.dedent(code), TF_CONFIG=json.dumps(config))

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(worker, range(2)))
