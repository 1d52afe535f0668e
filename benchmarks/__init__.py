"""Benchmarks. Run each as a module from the top folder, as in `python -m benchmarks.speed`."""

import os

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
