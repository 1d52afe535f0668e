"""On a real local Ray."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import mlflow_xai
from mlflow_xai.engine.cluster import local_only
from tests import zoo

ray = pytest.importorskip("ray")


def test_workers_score_as_one_process_does_also_when_one_is_killed(tmp_path):
    np.save("images.npy", zoo.normal(16, 3, 12, 12))
    data = mlflow_xai.dataset(np.load(tmp_path / "images.npy", mmap_mode="r"), np.arange(16) % 3, masks=zoo.boxes(16))
    driver, model = os.getpid(), zoo.pt2(zoo.cnn(), zoo.normal(2, 3, 12, 12))

    def fatal(model, inputs, target):
        """The first worker to get here dies."""
        if os.getpid() != driver:
            Path(tmp_path, f"worker-{os.getpid()}").touch()
            try:
                Path(tmp_path, "killed").mkdir()
                os.kill(os.getpid(), signal.SIGKILL)
            except FileExistsError:
                pass
        return inputs

    options = {"explainers": {"smoothgrad": {"nt_samples": 2}, "gradcam": {}, "deeplift": {}, "fatal": fatal}}
    found, expected = zoo.evaluate(model, data, workers=2, **options), zoo.evaluate(model, data, **options)
    zoo.assert_same_scores(found, expected, 2e-3)
    assert found.metrics["model/accuracy"] == expected.metrics["model/accuracy"]
    assert len(list(tmp_path.glob("worker-*"))) == 3
    assert not ray.is_initialized()


def test_an_existing_cluster_is_joined_and_left_running():
    from ray.cluster_utils import Cluster

    with local_only():
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
        try:
            assert cluster.address.startswith("127.0.0.1:")
            assert "dashboard" not in cluster.head_node.all_processes
            found = zoo.evaluate(zoo.mlp(), zoo.normal(20, 6), ray_address=cluster.address)
            assert cluster.remaining_processes_alive()
        finally:
            cluster.shutdown()
    zoo.assert_same_scores(found, zoo.evaluate(zoo.mlp(), zoo.normal(20, 6)))
