"""From finished batches to scores, means, verdicts, curves and heatmaps."""

from typing import Any

import numpy as np

from mlflow_xai.core import overlap
from mlflow_xai.core.errors import Need, Skip
from mlflow_xai.core.keys import safe
from mlflow_xai.core.results import RANDOM, Row, Scores
from mlflow_xai.core.statistics import holm, oriented, verdict
from mlflow_xai.data.outcomes import Outcomes
from mlflow_xai.data.samples import Samples
from mlflow_xai.engine.job import POOLED_METRICS, Job, Key, Phase
from mlflow_xai.engine.pictures import lead_task, roles_of
from mlflow_xai.engine.schedule import FinishedWork


class Summary:
    def __init__(self, job: Job, finished: FinishedWork, samples: Samples) -> None:
        self.job, self.finished, self.samples = job, finished, samples
        self.pictures: dict[str, Any] = {}
        """By file name, those that `heatmaps` has chosen."""
        self._views = {masks: self._view(masks) for masks in (False, True)}
        self.scores = {task: self._column_of(task, ("score", *task)) for task in job.plan.tasks}

    def _column_of(self, task: tuple[str, str], name: Key) -> Scores:
        """On the rows that the task got."""
        masks = self._localises(task[1])
        found = self.column(name, masks)
        if task not in self.job.only_on:
            return found
        given = np.isin(self._views[masks][2], self.job.only_on[task])
        return Scores(
            found.samples[given], found.values[given], None if found.clusters is None else found.clusters[given]
        )

    def _localises(self, metric: str) -> bool:
        return Need.MASKS in self.job.plan.metrics[metric].needs

    def _view(self, masks: bool) -> tuple[tuple[Phase, ...], np.ndarray, np.ndarray, Scores]:
        """The phases of a fair draw, the order of their rows, those rows, and their ids and clusters."""
        phases: tuple[Phase, ...] = ("main", "masked") if masks else ("main",)
        rows = self.finished.rows(*phases)
        order = np.argsort(rows)
        if masks and self.job.masks is not None:
            order = order[self.job.masks.present[rows[order]]]
        rows, ids, clusters = rows[order], self.samples.ids, self.samples.clusters
        return (
            phases,
            order,
            rows,
            Scores(rows if ids is None else ids[rows], rows, None if clusters is None else clusters[rows]),
        )

    def column(self, name: Key, masks: bool = False) -> Scores:
        phases, order, _, who = self._views[masks]
        return who._replace(values=self.finished.values(name, *phases)[order])

    def table(self, skipped: list[Row]) -> list[Row]:
        """The rows of `Results.summary`. Those with no value are added to `skipped`."""
        plan, rows = self.job.plan, []
        for (label, name), scores in self.scores.items():
            metric, found = plan.metrics[name], scores.mean(plan.metrics[name].bounds)
            defined = scores.values[~np.isnan(scores.values)]
            row: Row = {"explainer": label, "metric": name} | found._asdict() | {"p_value": np.nan, "gain": np.nan}
            row |= {
                "std": defined.std(ddof=1) if found.n > 1 else np.nan,
                "median": np.median(defined) if found.n else np.nan,
            }
            row |= {"undefined": len(scores.values) - found.n, "why_undefined": self._why_undefined(label, name)}
            if label != RANDOM and (RANDOM, name) in self.scores:
                paired = scores.less(self.scores[RANDOM, name]).mean()
                row |= {"gain": oriented(paired.mean, metric.better), "p_value": paired.p_value}
            if not found.n and label not in plan.controls:
                reason = (
                    f"No sample has a value: {row['why_undefined']}." if row["undefined"] else "No sample was reached."
                )
                skipped.append(
                    Skip(Need.DEFINED, reason, "Check the explainer, the masks and `time_budget`.").row(name, label)
                )
            rows.append(row)
        for row, p_value in zip(rows, holm([row["p_value"] for row in rows])):
            row |= {"p_value": p_value, "verdict": "" if np.isnan(row["gain"]) else verdict(row["gain"], p_value)}
        return rows

    def _why_undefined(self, label: str, name: str) -> str:
        undefined, masks = np.isnan(self.scores[label, name].values), self._localises(name)
        if not undefined.any():
            return ""
        blank = undefined & (
            label not in self.job.plan.controls and self._column_of((label, name), ("blank", label)).values
        )
        other = (
            "an empty mask or no relevance" if masks else "a map or an output that does not vary, or too few features"
        )
        causes = {"an all-zero or non-finite map": blank.sum(), other: (undefined & ~blank).sum()}
        return "; ".join(f"{count} with {cause}" for cause, count in causes.items() if count)

    def totals(self) -> tuple[list[Row], list[Row]]:
        """The mean removal curves, and a table's global importance."""
        found: dict[str, list[Row]] = {"curves": [], "importance": []}
        for (kind, label, *rest), total in self.finished.totals().items():
            means = total[:-1] / (total[-1] or np.nan)
            if kind == "curve" and total[-1]:
                shares, heights = np.split(means, 2)
                found["curves"].append({"explainer": label, "metric": rest[0], "shares": shares, "heights": heights})
            elif kind == "importance":
                names = self.job.reader.features.names
                found[kind] += [
                    {"explainer": label, "feature": name, "share": share} for name, share in zip(names, means)
                ]
        return found["curves"], found["importance"]

    def poolings(self) -> list[Row]:
        if self.job.options.pooling != "all" or self.job.masks is None or not self.finished.of("main"):
            return []
        labels = [label for label in dict(self.job.tasks("masked")) if label not in self.job.plan.controls]
        names = [
            (label, metric, pooling) for label in labels for metric in POOLED_METRICS for pooling in overlap.POOLINGS
        ]
        columns = {name: self.column(("pooled", *name), masks=True).values for name in names}
        return [
            dict(zip(("explainer", "metric", "pooling"), name))
            | {"n": np.isfinite(values).sum()}
            | overlap.describe(values)
            for name, values in columns.items()
        ]

    def heatmaps(self, outcomes: Outcomes, names: list[Any] | None) -> list[Row]:
        """The index of the heatmaps. `names` are the classes as they are shown."""
        job, kept = self.job, {row: found for done in self.finished.batches for row, found in done.pictures.items()}
        if not kept:
            return []
        lead = lead_task(job.plan)
        localised = self._localises(lead[1])
        gains = self.column(("score", *lead), localised).values * oriented(1, job.plan.metrics[lead[1]].better)
        roles = roles_of(self._views[localised][2], gains, job.shown, kept, job.options.heatmaps)
        targets = {
            row: int(done.values["target",][done.rows == row][0])
            for done in self.finished.batches
            for row in done.pictures
        }
        index = []
        for role in ("worst", "typical", "best"):
            for place, row in enumerate((row for row in roles if roles[row] == role), start=1):
                sample = row if self.samples.ids is None else self.samples.ids[row]
                entry: Row = {"file": f"{role}-{place}-sample-{safe(sample)}.png", "sample": sample, "role": role}
                if names and outcomes.truth is not None:
                    entry["label"] = names[outcomes.truth[row]]
                if names and job.model:
                    entry["explained"] = names[targets[row]]
                index.append(entry | {"lead": lead})
                self.pictures[entry["file"]] = kept[row]
        return index
