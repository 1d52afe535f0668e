"""Captum's methods, users' own, and the controls."""

from mlflow_xai.explainers import attnlrp, gradients, layered, perturbation, shapley

__all__ = ["attnlrp", "gradients", "layered", "perturbation", "shapley"]
