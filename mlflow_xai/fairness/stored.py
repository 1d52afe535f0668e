"""Fairness metrics from the counts that a run stored, for comparing runs."""

import numpy as np

from mlflow_xai.core.results import Row
from mlflow_xai.fairness import counts
from mlflow_xai.fairness.gaps import statistic, taking_part
from mlflow_xai.fairness.metrics import CLASSIFICATION, THEIL
from mlflow_xai.fairness.resampling import Estimate


def metric_draws(stored: Row, generator: np.random.Generator) -> dict[str, np.ndarray]:
    """Draws of each metric that the counts can give, and of the accuracy."""
    table = counts.Counts(*(np.array(stored[name]) for name in ("weights", "variances", "possible")))
    draws = table.redrawn(generator)
    rates = {
        name: Estimate(counts.rate(table.weights, name), *[counts.rate(draws, name)] * 2) for name in stored["rates"]
    }
    rates = counts.with_derived(rates)
    found = {"accuracy": counts.rate(draws.sum(1), "accuracy"), THEIL: counts.theil_index(draws.sum(1))}
    for name, metric in CLASSIFICATION.items():
        if name != THEIL and all(rate in rates for rate in metric.rates):
            parts = taking_part(metric.form, [rates[rate] for rate in metric.rates], np.array(stored["sets_gaps"]))
            if parts:
                found[name] = statistic(metric.form, [part.draws for part in parts], metric.pair(stored["pair"]))
    return found
