import os

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "RAY_USAGE_STATS_ENABLED": "0"}
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "MPLBACKEND": "Agg"}
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _registries():
    """What a test registers goes with it."""
    from mlflow_xai.engine.catalogue import METHODS, METRICS

    before = dict(METHODS), dict(METRICS)
    yield
    for registry, content in zip((METHODS, METRICS), before):
        registry.clear()
        registry.update(content)


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("MLFLOW_XAI_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("The public data sets are not there. Set MLFLOW_XAI_DATA to their folder.")
    return folder


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Making MLflow's tables takes seconds, so each test gets a copy."""
    import mlflow

    path = tmp_path_factory.mktemp("database") / "empty.db"
    mlflow.MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


def _tracking_at(uri, monkeypatch, artifacts=None):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
    mlflow.set_tracking_uri(uri)
    mlflow.set_experiment(experiment_id=mlflow.create_experiment(f"test-{time.time_ns()}", artifacts))
    yield mlflow.MlflowClient()
    while mlflow.active_run():
        mlflow.end_run()
    mlflow.clear_active_model()


@pytest.fixture
def store(empty_database, tmp_path, monkeypatch):
    """A real SQLite store, as the client of it."""
    shutil.copy(empty_database, tmp_path / "store.db")
    yield from _tracking_at(f"sqlite:///{tmp_path / 'store.db'}", monkeypatch, (tmp_path / "artifacts").as_uri())


@pytest.fixture(scope="session")
def server_url(empty_database, tmp_path_factory):
    """A real tracking server on loopback, which proxies the artifacts."""
    folder = tmp_path_factory.mktemp("server")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shutil.copy(empty_database, folder / "server.db")
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", f"sqlite:///{folder / 'server.db'}", "--artifacts-destination", folder / "files"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        for _ in range(240):
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5)
                break
            except OSError:
                time.sleep(0.5)
        else:
            pytest.fail((folder / "log").read_text())
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(server.pid, 9)
        server.wait()


@pytest.fixture
def server(server_url, monkeypatch):
    yield from _tracking_at(server_url, monkeypatch)


@pytest.fixture
def page():
    """A tab of Chromium that reaches nothing but this machine."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("There is no Chromium.")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    quiet += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser, args=quiet).new_page()
        page.set_viewport_size({"width": 2400, "height": 950})
        page.set_default_timeout(60_000)
        page.context.route(
            "**/assistant/**", lambda route: route.abort()
        )  # MLflow's UI would look for a language model
        yield page
