"""The fairness side of an evaluation: the audit, AIF360's metrics, and the explanations by group."""

import numpy as np

from mlflow_xai.config import Options
from mlflow_xai.core.errors import Need, Skip
from mlflow_xai.core.keys import key
from mlflow_xai.core.results import Row
from mlflow_xai.data.samples import Samples
from mlflow_xai.engine.catalogue import Wanted
from mlflow_xai.engine.job import Key, Phase
from mlflow_xai.engine.subject import Subject
from mlflow_xai.engine.summary import Summary
from mlflow_xai.fairness import aif360
from mlflow_xai.fairness.attributes import Attribute
from mlflow_xai.fairness.audit import Population, Tables, audit
from mlflow_xai.fairness.explanations import explanation_gaps, tells
from mlflow_xai.fairness.gaps import Gap

_ROWS_FOR_PROXIES = 10_000
_NO_GROUPS = Skip(Need.GROUPS, "It needs each row's group.", "Give `sensitive`.")


def audited(
    attributes: list[Attribute],
    population: Population,
    rows: np.ndarray | None,
    samples: Samples,
    wanted: Wanted,
    options: Options,
) -> tuple[Tables, Row | None]:
    """The tables and the scan's subgroup. `rows` are those that the population holds, if not all."""
    if rows is not None:
        attributes = [attribute.at(rows) for attribute in attributes]
    tables, subgroup = audit(attributes, population, options.slice_by, wanted.fairness), None
    for name, parameters in wanted.aif360.items():
        for attribute in [None] if name == aif360.SCAN else attributes:
            try:
                if attribute is None:
                    table = samples.frame if rows is None or samples.frame is None else samples.frame.iloc[rows]
                    subgroup = aif360.scan(attributes, table, population, **parameters)
                else:
                    value = aif360.measure(name, parameters, attribute, population)
                    tables.fairness.append({"attribute": attribute.name, "metric": name} | Gap(value)._asdict())
            except Skip as skip:
                tables.skipped.append(skip.row(name, attribute=attribute.name if attribute else ""))
    if not attributes:
        tables.skipped += [_NO_GROUPS.row(name) for name in [*wanted.fairness, *wanted.aif360] if name != aif360.SCAN]
    return tables, subgroup


def telling_features(
    subject: Subject, attributes: list[Attribute], order: np.ndarray
) -> tuple[dict[Key, list[int]], list[Row]]:
    """For a table: the features that hold each attribute, and those that best predict it."""
    if subject.features.kind != "table" or subject.source is None or not attributes:
        return {}, []
    rows, names = order[:_ROWS_FOR_PROXIES], subject.features.names
    table = subject.load(rows).cpu().numpy()
    watched: dict[Key, list[int]] = {}
    described = []
    for attribute in attributes:
        found = tells(attribute, rows, table, subject.features)
        watched |= {
            ("sensitive_share", attribute.name): found.sensitive,
            ("proxy_share", attribute.name): list(found.proxies),
        }
        proxies = {names[feature]: strength for feature, strength in found.proxies.items()}
        described.append(
            {"attribute": attribute.name, "sensitive": [names[f] for f in found.sensitive], "proxies": proxies}
        )
    return {name: features for name, features in watched.items() if features}, described


def explanations_by_group(summary: Summary, attributes: list[Attribute], tables: Tables) -> list[Row]:
    """The rows of `Results.explanation_groups`. The gaps and the shares are added to the tables."""
    job, gathered = summary.job, summary.gathered
    by_group: list[Row] = []
    own = job.tasks("top_up")
    for localises in (False, True) if gathered.of("main") else ():
        tasks = [task for task in own if (Need.MASKS in job.plan.metrics[task[1]].needs) == localises]
        phases: list[Phase] = ["main", "top_up", "masked"] if localises else ["main", "top_up"]
        rows, first = np.unique(gathered.rows(*phases), return_index=True)
        if localises and job.masks is not None:
            rows, first = rows[job.masks.present[rows]], first[job.masks.present[rows]]
        for attribute in attributes if tasks and len(rows) else ():
            scores = (
                (*task, gathered.values(("score", *task), *phases)[first], job.plan.metrics[task[1]].bounds)
                for task in tasks
            )
            settings = summary.samples.clusters, job.options.min_group_size, job.options.seed
            by_group += explanation_gaps(attribute, rows, scores, *settings, tables)
    for kind, name in job.watched if gathered.of("main") else ():
        for label in dict(own):
            found = summary.column(("share", label, kind, name)).mean((0, 1))
            row = {"attribute": name, "metric": f"{kind}/{label}", "path": [kind, label]}
            tables.fairness.append(row | Gap(found.mean, found.ci_low, found.ci_high)._asdict())
    return by_group


def with_keys(rows: list[Row], options: Options) -> list[Row]:
    """The rows of `Results.fairness`, each with the key under which it is logged."""
    for row in rows:
        where = (row["of"], f"by_{options.slice_by}", row["slice"]) if "slice" in row else (row["attribute"],)
        row["key"] = options.metric_prefix + key("fairness", *where, *row.pop("path", [row["metric"]]))
    return rows
