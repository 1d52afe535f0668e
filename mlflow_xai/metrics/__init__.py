"""Metrics that grade explanations: a module for each category."""

# The order here is the order in tables and in the report.
from mlflow_xai.metrics import faithfulness  # noqa: I001
from mlflow_xai.metrics import localisation, robustness, complexity, randomisation, axiomatic

__all__ = ["axiomatic", "complexity", "faithfulness", "localisation", "randomisation", "robustness"]
