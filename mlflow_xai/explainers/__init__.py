"""Captum's methods, users' own, and the controls."""

from mlflow_xai.explainers import gradients, layered, perturbation

__all__ = ["gradients", "layered", "perturbation"]
