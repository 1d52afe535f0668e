"""The one bridge to AIF360: its metrics by name, its subgroup scan and its reweighing."""

import inspect
import itertools
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mlflow_xai.core.errors import InputError, Need, Skip, unknown
from mlflow_xai.core.isolation import kept_generators
from mlflow_xai.core.results import Row
from mlflow_xai.core.statistics import mean_of
from mlflow_xai.core.streams import seed_for
from mlflow_xai.data.samples import gather
from mlflow_xai.fairness.attributes import Attribute, crossed, grouped
from mlflow_xai.fairness.population import NO_FAVORABLE_LABEL, NO_LABELS, Population, group_names, too_few_groups
from mlflow_xai.fairness.withholding import FEWEST_ROWS, WITHHELD, listed

PREFIX = "aif360."
SCAN = "aif360.bias_scan"
MOST_SCANNED_ROWS = 20_000
MOST_SCANNED_COLUMNS = 30
_NOT_ONE_NUMBER = ("binary_confusion_matrix", "generalized_binary_confusion_matrix", "performance_measures")
_NOT_METRICS = ("difference", "ratio", "consistency", "rich_subgroup", *_NOT_ONE_NUMBER)
_INDIVIDUAL = ("entropy", "theil", "coefficient_of_variation")
_RATIOS = ("_ratio", "disparate_impact")


@contextmanager
def _quiet() -> Iterator[None]:
    """AIF360 logs to the root logger when it is imported, which gives that a handler, and it reseeds NumPy."""
    root, stand_in = logging.getLogger(), logging.NullHandler()

    def not_theirs(record: logging.LogRecord) -> bool:
        return "aif360" not in record.pathname

    root.addHandler(stand_in)
    root.addFilter(not_theirs)
    try:
        with kept_generators(), warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            yield
    finally:
        root.removeFilter(not_theirs)
        root.removeHandler(stand_in)


def check(name: str, parameters: Mapping[str, Any]) -> None:
    """Refuses a name or an argument that AIF360 does not have."""
    with _quiet():
        from aif360.metrics import ClassificationMetric

    methods = {
        PREFIX + method: set(inspect.signature(function).parameters) - {"self"}
        for method, function in inspect.getmembers(ClassificationMetric, inspect.isfunction)
        if not method.startswith("_") and method not in _NOT_METRICS
    }
    methods[SCAN] = {"penalty", "num_iters"}
    if name not in methods:
        raise unknown("metric", name, methods)
    for parameter in parameters.keys() - methods[name]:
        raise unknown(f"parameter of {name}", parameter, methods[name])


def measure(
    name: str, parameters: Mapping[str, Any], attribute: Attribute, population: Population, large: list[int]
) -> float:
    """AIF360's value. A gap among several groups is the widest of any two `large` ones, as our own are."""
    method, outcomes = name.removeprefix(PREFIX), population.outcomes
    if outcomes.classes is None or outcomes.truth is None or outcomes.predicted is None:
        raise NO_LABELS
    if population.favorable is None:
        raise NO_FAVORABLE_LABEL
    individual = any(word in method for word in _INDIVIDUAL)
    if individual and population.weights is not None and len(np.unique(population.weights)) > 1:
        raise Skip(Need.SUPPORT, "AIF360 ignores row weights in this metric.", "Use theil_index.")
    if len(outcomes.classes) > 2 and method.startswith(("accuracy", "error_rate")):
        raise Skip(Need.SUPPORT, "AIF360 would count all other classes as one.", "Use worst_group_accuracy.")
    if "generalized" in method and not individual and outcomes.logits is None:
        raise Skip(Need.MODEL, "It needs scores.", "Give a model, or probabilities as the predictions.")
    compares = method.endswith(("difference", "_error", *_RATIOS)) or method.startswith("between_group")
    if not attribute.groups or (compares and len(large) < 2):
        raise too_few_groups(population.min_group_size)
    if attribute.pair is None and parameters.get("privileged") is not None:
        raise Skip(Need.GROUPS, "AIF360's `privileged` needs just two groups.", "Read the rate in `Results.groups`.")
    every_pair = list(itertools.permutations(large, 2)) if compares else [(0, 0)]
    with _quiet():
        values = _values(method, parameters, attribute, population, [attribute.pair] if attribute.pair else every_pair)
    if not values:
        raise Skip(
            Need.DEFINED, "Its denominator is zero.", "Evaluate more rows, so that each group has both outcomes."
        )
    if attribute.pair or not compares:
        return values[0]
    return min(values) if method.endswith(_RATIOS) else max(map(abs, values))


def _values(
    method: str,
    parameters: Mapping[str, Any],
    attribute: Attribute,
    population: Population,
    pairs: list[tuple[int, int]],
) -> list[float]:
    from aif360.datasets import BinaryLabelDataset
    from aif360.metrics import ClassificationMetric

    outcomes = population.outcomes
    assert population.favorable is not None and outcomes.truth is not None and outcomes.predicted is not None
    frame = pd.DataFrame({"group": attribute.codes, "label": np.isin(outcomes.truth, population.favorable)}).astype(
        float
    )
    true = BinaryLabelDataset(df=frame, label_names=["label"], protected_attribute_names=["group"])
    if population.weights is not None:
        true.instance_weights = population.weights
    predicted = true.copy()
    predicted.labels = np.isin(outcomes.predicted, population.favorable).astype(float)[:, None]
    if outcomes.logits is not None:
        predicted.scores = outcomes.probability(population.favorable)[:, None]
    values = []
    for other, privileged in pairs:
        sides = [[{"group": other}], [{"group": privileged}]] if other != privileged else []
        values.append(float(getattr(ClassificationMetric(true, predicted, *sides), method)(**parameters)))
    return [value for value in values if np.isfinite(value)]


def scan(
    attributes: list[Attribute],
    table: pd.DataFrame | None,
    population: Population,
    penalty: float = 2.0,
    num_iters: int = 5,
) -> Row:
    """The subgroup in which the model errs most (Zhang and Neill, 2016).

    It is sought in one half of the rows and measured in the other, since any search finds something in noise.
    """
    outcomes = population.outcomes
    if outcomes.classes is None or outcomes.truth is None or outcomes.predicted is None:
        raise NO_LABELS
    wrong = outcomes.truth != outcomes.predicted
    columns = {attribute.name: _names(attribute) for attribute in attributes}
    for name, values in ({} if table is None else table).items():
        if name not in columns and len(columns) < MOST_SCANNED_COLUMNS:
            many = values.nunique() > 10 and pd.api.types.is_numeric_dtype(values)
            found = grouped(str(name), pd.Categorical(pd.qcut(values, 4, duplicates="drop") if many else values))
            if 1 < len(found.groups) <= 50:
                columns[found.name] = _names(found)
    generator = np.random.default_rng(seed_for(population.seed, "scan"))
    units = np.arange(len(wrong)) if population.clusters is None else population.clusters
    sought = generator.permutation(units.max() + 1)[units] % 2 == 0
    search = generator.permutation(np.flatnonzero(sought))[:MOST_SCANNED_ROWS]
    if not columns or not 0 < wrong[search].sum() < len(search):
        raise Skip(
            Need.GROUPS, "There are no columns to scan, or no errors.", "Give `sensitive`, or a table of inputs."
        )
    frame = pd.DataFrame(columns, dtype=object)
    with _quiet():
        from aif360.detectors import bias_scan

        settings = {"favorable_value": 1, "overpredicted": False, "penalty": penalty, "num_iters": num_iters}
        subgroup, _ = bias_scan(frame.iloc[search], pd.Series(wrong[search].astype(int), index=search), **settings)
    subgroup = {name: [value for value in values if value != WITHHELD] for name, values in subgroup.items()}
    inside = (frame.isin(subgroup).sum(axis=1) == len(subgroup)).to_numpy()[~sought]
    if not subgroup or min(inside.sum(), (~inside).sum()) < FEWEST_ROWS:
        raise Skip(Need.DEFINED, "The scan found no subgroup with more errors than the rest.", "Nothing is needed.")
    weights = np.ones(len(inside)) if population.weights is None else population.weights[~sought]
    errors = wrong[~sought]
    rates = [float(np.average(errors[side], weights=weights[side])) for side in (inside, ~inside)]
    # Each row's share of the difference between the two rates, about the common rate.
    shares = np.where(inside, 1 / weights[inside].sum(), -1 / weights[~inside].sum()) * weights * len(inside)
    test = mean_of(shares * (errors - np.average(errors, weights=weights)), units[~sought])
    pooled = np.average(errors, weights=weights)
    by_chance = special.bdtrc(int(errors[inside].sum()) - 1, int(inside.sum()), pooled) if weights.std() == 0 else 0
    return {
        "subgroup": {name: sorted(values) for name, values in subgroup.items()},
        "n": int(inside.sum()),
        "error_rate": rates[0],
        "error_rate_elsewhere": rates[1],
        "p_value": max(test.p_value / 2 if test.mean > 0 else 1 - test.p_value / 2, float(by_chance)),
    }


def _names(attribute: Attribute) -> np.ndarray:
    return np.where(listed(attribute.codes), np.array(group_names(attribute))[attribute.codes], WITHHELD)


def reweigh(targets: Any, sensitive: Any) -> np.ndarray:
    """Kamiran and Calders' (2012) weights, under which every group has the same share of each label.

    `sensitive` is one attribute's values, or several by name, which are crossed. Rows with no group form one.
    """
    named = isinstance(sensitive, Mapping | pd.DataFrame)
    samples = gather(targets=targets, sensitive=sensitive if named else {"sensitive": sensitive})
    if samples.targets is None or samples.targets.ndim != 1 or not samples.sensitive:
        raise InputError("`reweigh` needs one label and one group for each row.")
    groups = crossed([grouped(name, values) for name, values in samples.sensitive.items()]).codes
    rows = pd.DataFrame({"group": groups}, index=pd.Index(groups, name="group"))
    with _quiet():
        # Unlike the classic class of this name, this one is right for any number of groups.
        from aif360.sklearn.preprocessing import Reweighing

        labels = grouped("targets", pd.Categorical(samples.targets)).codes
        return np.asarray(Reweighing("group").fit_transform(rows, labels)[1])
