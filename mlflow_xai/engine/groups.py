"""The fairness side of an evaluation: the audit, AIF360's metrics, and the explanations by group."""

import math
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, Need, Skip
from mlflow_xai.core.keys import key
from mlflow_xai.core.results import Row
from mlflow_xai.engine.context import Context
from mlflow_xai.engine.job import Key, Phase
from mlflow_xai.engine.summary import Summary
from mlflow_xai.fairness import aif360
from mlflow_xai.fairness.attributes import Attribute
from mlflow_xai.fairness.audit import Tables, audit
from mlflow_xai.fairness.buckets import Secret
from mlflow_xai.fairness.explanations import explanation_gaps, revealing_features
from mlflow_xai.fairness.gaps import Gap
from mlflow_xai.fairness.metrics import SWAP
from mlflow_xai.fairness.population import Population, only_listed
from mlflow_xai.fairness.swaps import swap_rate
from mlflow_xai.fairness.withholding import FEWEST_ROWS, exposed_among_named
from mlflow_xai.inputs.reader import Reader

_ROWS_FOR_PROXIES = 10_000
_NO_GROUPS = Skip(Need.GROUPS, "It needs each row's group.", "Give `sensitive`.")
_NOT_READ = Skip(Need.MODEL, "It needs a classifier of a table that reads the attribute.", "Read the other gaps.")
_FAILS_ON_SWAPS = Skip(
    Need.MODEL, "The model fails on a row whose group is changed.", "Let it take each group with any other values."
)
_EXPOSED = Skip(
    Need.GROUPS,
    f"They are in a group, crossing or slice of under {FEWEST_ROWS} rows that subtraction would give away, so they "
    "count in no model/ or fairness/ key.",
    "Evaluate more rows, or merge groups.",
)


def audited(context: Context) -> tuple[Tables, Row | None]:
    """The tables of the audit, and the subgroup that the scan found."""
    (attributes, population, usable), wanted, frame = context.audited, context.wanted, context.samples.frame
    if not len(usable):
        return Tables(), None
    tables, subgroup = audit(attributes, population, usable, context.options.slice_by, wanted.fairness), None
    kept = np.flatnonzero(usable)
    if not usable.all():
        tables.skipped.append(_EXPOSED.row(f"{len(usable) - len(kept):,} of the rows"))
    if SWAP in wanted.fairness or not wanted.fairness:
        _add_swap_rates(context, tables)
    for name, parameters in wanted.aif360.items():
        for attribute in [None] if name == aif360.SCAN else attributes:
            try:
                if attribute is not None:
                    value = aif360.measure(name, parameters, *_for_aif360(attribute, population, usable, tables))
                    tables.fairness.append({"attribute": attribute.name, "metric": name} | Gap(value)._asdict())
                elif len(kept):
                    table = None if frame is None else frame.iloc[np.flatnonzero(context.counted)[kept]]
                    subgroup = aif360.scan(
                        [each.at(kept) for each in attributes], table, context.reportable, **parameters
                    )
            except Skip as skip:
                tables.skipped.append(skip.row(name, attribute=attribute.name if attribute else ""))
    if not attributes:
        tables.skipped += [_NO_GROUPS.row(name) for name in [*wanted.fairness, *wanted.aif360] if name != aif360.SCAN]
    return _with_keys(tables, context.options), subgroup


def _add_swap_rates(context: Context, tables: Tables) -> None:
    """A model that does not read an attribute gets a skip for it only if `metrics` names the rate."""
    (attributes, population, usable), options = context.audited, context.options
    predictor, table = context.job.predictor if context.job else None, None
    if context.stopped or time.monotonic() > (context.deadline or math.inf):
        return
    attributes = [attribute for attribute in attributes if attribute.name in context.samples.sensitive]
    if predictor and attributes and population.outcomes.classes:
        with suppress(InputError):  # a model that does not run beside its stored predictions is listed already
            table = predictor.table(context.samples)
    for attribute in attributes:
        try:
            if predictor is None or table is None:
                raise _NOT_READ
            decisions = partial(predictor.decisions, threshold=options.threshold)
            rows = table if context.counted.all() else table[context.counted]
            found = swap_rate(attribute, population, usable, rows, options.features.get(attribute.name), decisions)
            if found is None:
                raise _NOT_READ
            tables.fairness.append({"attribute": attribute.name, "metric": SWAP} | found._asdict())
        except InputError as error:
            skip = error if isinstance(error, Skip) else _FAILS_ON_SWAPS
            if skip is not _NOT_READ or context.wanted.fairness:
                tables.skipped.append(skip.row(SWAP, attribute=attribute.name))


def _for_aif360(
    whole: Attribute, population: Population, usable: np.ndarray, tables: Tables
) -> tuple[Attribute, Population, list[int]]:
    """The listed groups, their rows, and those of them that set any gap."""
    attribute, population = only_listed(whole, population, usable)
    rows = [row for row in tables.groups if row["attribute"] == whole.name]
    large = [code for code, row in enumerate(rows) if not row["small"] or row.get("apart_in")]
    return attribute if whole.pair else replace(attribute, privileged=None), population, large


def features_that_reveal(
    reader: Reader, attributes: list[Attribute], order: np.ndarray
) -> tuple[dict[Key, list[int]], list[Row]]:
    """For a table: the features that hold each attribute, and those that best predict it."""
    if not reader.features.tabular or reader.source is None or not attributes:
        return {}, []
    rows, names = order[:_ROWS_FOR_PROXIES], reader.features.names
    table = reader.load(rows).inputs.cpu().numpy()
    watched: dict[Key, list[int]] = {}
    described = []
    for attribute in attributes:
        found = revealing_features(attribute, rows, table, reader.features)
        watched |= {
            ("sensitive_share", attribute.name): found.sensitive,
            ("proxy_share", attribute.name): list(found.proxies),
        }
        proxies = {names[feature]: strength for feature, strength in found.proxies.items()}
        described.append(
            {"attribute": attribute.name, "sensitive": [names[f] for f in found.sensitive], "proxies": proxies}
        )
    return {name: features for name, features in watched.items() if features}, described


def explanations_by_group(summary: Summary, attributes: list[Attribute]) -> Tables:
    """Each score's mean by group, its largest gap, and the shares of the sensitive columns."""
    job, finished, samples, options = summary.job, summary.finished, summary.samples, summary.job.options
    tables = Tables()
    own = job.tasks("top_up")
    for localises in (False, True) if finished.of("main") else ():
        tasks = [task for task in own if (Need.MASKS in job.plan.metrics[task[1]].needs) == localises]
        phases: list[Phase] = ["main", "top_up", "masked"] if localises else ["main", "top_up"]
        rows, first = np.unique(finished.rows(*phases), return_index=True)
        if localises and job.masks is not None:
            rows, first = rows[job.masks.present[rows]], first[job.masks.present[rows]]
        if not (attributes and len(rows)):
            continue
        # A mean describes the rows on which it is defined, so each set of such rows is withheld from on its own.
        by_rows: dict[bytes, list[tuple[str, str, np.ndarray, tuple[float, float]]]] = {}
        for task in tasks:
            values = finished.values(("score", *task), *phases)[first]
            by_rows.setdefault(np.isnan(values).tobytes(), []).append((*task, values, job.plan.metrics[task[1]].bounds))
        named = np.isin(rows, finished.rows(*(phase for phase in phases if phase != "top_up")))
        luck = Secret.of(samples.targets, samples.sensitive).generator("cover").random(len(rows))
        explained = [attribute.at(rows) for attribute in attributes]
        settings = None if samples.clusters is None else samples.clusters[rows], options.min_group_size, options.seed
        for scores in by_rows.values():
            usable = ~np.isnan(scores[0][2])
            if usable.any():
                codes = [attribute.codes[usable] for attribute in explained]
                usable[usable.copy()] = ~exposed_among_named(codes, named[usable], luck[usable])
            for attribute in explained:
                tables.groups += explanation_gaps(attribute, usable, scores, *settings, tables)
    for kind, name in job.watched if finished.of("main") else ():
        for label in dict(own):
            found = summary.column(("share", label, kind, name)).mean((0, 1))
            row = {"attribute": name, "metric": f"{kind}/{label}", "path": [kind, label]}
            tables.fairness.append(row | Gap(found.mean, found.ci_low, found.ci_high)._asdict())
    return _with_keys(tables, options)


def _with_keys(tables: Tables, options: Options) -> Tables:
    """Gives each gap the key under which it is logged."""
    for row in tables.fairness:
        where = (row["of"], f"by_{options.slice_by}", row["slice"]) if "slice" in row else (row["attribute"],)
        row["key"] = options.metric_prefix + key("fairness", *where, *row.pop("path", [row["metric"]]))
    return tables
