"""Runs a job's batches, here or on a cluster, in time and with nothing done twice."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from mlflow_xai.core.errors import InputError, stopped_by
from mlflow_xai.core.progress import OutOfTime, Progress
from mlflow_xai.engine import pictures
from mlflow_xai.engine.cache import Cache
from mlflow_xai.engine.cluster import Cluster
from mlflow_xai.engine.job import FinishedBatch, Job, Key, Phase, Work
from mlflow_xai.predictors.model import PassCounter

_MOST_BATCH_ROWS = 4096
_PASSES_IN_A_BATCH = 256
"""A batch is what a killed run can lose, so a costly suite gets small ones."""


@dataclass
class FinishedWork:
    """The finished batches. Only the pictures that can still be chosen are kept."""

    batches: list[FinishedBatch] = field(default_factory=list)
    partial: str | None = None
    error: BaseException | None = None
    """What stopped the work, to be raised once the finished batches are saved."""

    def of(self, *phases: Phase) -> list[FinishedBatch]:
        return [done for done in self.batches if done.phase in phases]

    def rows(self, *phases: Phase) -> np.ndarray:
        return np.concatenate([done.rows for done in self.of(*phases)] or [np.zeros(0, dtype=np.int64)])

    def values(self, key: Key, *phases: Phase) -> np.ndarray:
        """NaN for rows that did not get that task."""
        found = [
            done.values[key] if key in done.values else np.full(len(done.rows), np.nan) for done in self.of(*phases)
        ]
        return np.concatenate(found or [np.zeros(0)])

    def totals(self) -> dict[Key, np.ndarray]:
        batches = self.of("main")
        return {
            key: np.sum([done.totals[key] for done in batches], axis=0)
            for key in (batches[0].totals if batches else ())
        }


class Schedule:
    def __init__(self, job: Job, phases: dict[Phase, np.ndarray], cache: Cache | None, deadline: float | None) -> None:
        self.job, self.cache, self.deadline = job, cache, deadline
        self.phases = {phase: rows for phase, rows in phases.items() if len(rows)}
        self.finished = FinishedWork()
        self.cluster: Cluster | None = None
        self._finished = {phase: np.zeros(job.size, dtype=bool) for phase in self.phases}
        self._scores: np.ndarray | None = None
        self._pictured: list[tuple[float, FinishedBatch, int]] = []

    def run(self) -> FinishedWork:
        options = self.job.options
        for done in self.cache or ():
            if done.phase in self._finished and not self._finished[done.phase][done.rows].any():
                self._keep(done)
        left = {phase: rows[~self._finished[phase][rows]] for phase, rows in self.phases.items()}
        stretches = [
            (phase, some) for phase, rows in left.items() if len(rows) for some in self.job.stretches(phase, rows)
        ]
        total = sum(self._cost(phase, rows) * len(rows) for phase, rows in stretches)
        self.progress = Progress(total, options.progress, self.deadline, self._advice())
        try:
            if total and (options.workers or options.ray_address):
                self.cluster = Cluster(self.job, options)
            for phase, rows in stretches:
                self._run_phase(phase, rows)
        except BaseException as error:
            refused_early = isinstance(error, InputError) and not self.finished.of("main", "masked")
            if refused_early or not self.finished.batches:
                raise
            self.finished.error = error
        finally:
            self.progress.close()
            if self.cluster:
                self.cluster.close()
        self._note_what_is_missing()
        return self.finished

    def _cost(self, phase: Phase, rows: np.ndarray) -> float:
        """Forward passes for each of these rows."""
        return self.job.plan.passes(self.job.tasks(phase, rows))

    def _run_phase(self, phase: Phase, rows: np.ndarray) -> None:
        progress = self.progress
        left = progress.seconds_left()
        if phase == "predict" and left is not None and "main" in self.phases:
            progress.deadline = time.monotonic() + left / 2  # the other half is for explaining
        works = self._works(phase, rows)
        try:
            for done in self.cluster.run(works, progress) if self.cluster else self._here(works):
                try:
                    if self.cache:
                        self.cache.add(done)  # first, since keeping a batch drops its spare pictures
                finally:
                    self._keep(done)
                progress.finished += self._cost(phase, rows) * len(done.rows)
                progress.show()
        except OutOfTime:
            pass
        finally:
            progress.deadline = self.deadline

    def _here(self, works: Iterator[Work]) -> Iterator[FinishedBatch]:
        counter, progress = self.job.predictor.counter or PassCounter(0, 1), self.progress
        for work in works:
            progress.check()
            counter.passes, planned = 0, self._cost(work.phase, work.rows) * len(work.rows)

            def watch(planned: float = planned) -> None:
                progress.show(min(planned, counter.passes))
                progress.check()

            counter.on_pass = watch
            try:
                batches = self.job.run(work)
            finally:
                counter.on_pass = None
            yield from batches

    def _works(self, phase: Phase, rows: np.ndarray) -> Iterator[Work]:
        size, started, position = self._batch_size(phase, rows), time.monotonic(), 0
        batches = (self.job.predictor if phase == "predict" else self.job.reader).batches
        while position < len(rows):
            left, step = self.progress.seconds_left(), len(rows)
            if left is not None:
                # A batch that is cut off is lost, so each takes a small part of the time that is left.
                pace = position / max(time.monotonic() - started, 1e-9)
                step = max(1, min(size, 4 * position, int(pace * left / 4)))
            for some in batches(rows[position : position + step], size):
                known = self._scores is not None and self._finished["predict"][some].all()
                yield Work(phase, some, self._scores[some] if self._scores is not None and known else None)
            position += step

    def _batch_size(self, phase: Phase, rows: np.ndarray) -> int:
        job = self.job
        if job.options.batch_size:
            return job.options.batch_size
        size = _MOST_BATCH_ROWS if phase == "predict" else 2**21 // math.prod(job.reader.features.shape)
        if phase != "predict" and job.model:
            fit = job.model.pass_rows(job.reader.features)
            size = min(fit, int(fit * _PASSES_IN_A_BATCH / self._cost(phase, rows)))
        if self.cluster:
            size = min(size, -(-len(rows) // (4 * len(self.cluster.workers))))
        return max(1, min(size, _MOST_BATCH_ROWS))

    def _keep(self, done: FinishedBatch) -> None:
        self.finished.batches.append(done)
        self._finished[done.phase][done.rows] = True
        if done.phase == "predict":
            scores = done.values["scores",]
            if self._scores is None:
                self._scores = np.empty((self.job.size, scores.shape[1]), scores.dtype)
            self._scores[done.rows] = scores
        elif done.pictures:
            self._drop_spare_pictures(done)

    def _drop_spare_pictures(self, done: FinishedBatch) -> None:
        scores = done.values.get(("score", *pictures.lead_task(self.job.plan)), np.full(len(done.rows), np.nan))
        for place in np.flatnonzero(np.isin(done.rows, list(done.pictures)) & ~np.isin(done.rows, self.job.shown)):
            self._pictured.append((scores[place], done, int(done.rows[place])))
        needed = set(
            np.concatenate(pictures.extremes(np.array([p[0] for p in self._pictured]), self.job.options.heatmaps))
        )
        for entry, (_, batch, row) in enumerate(self._pictured):
            if entry not in needed:
                del batch.pictures[row]
        self._pictured = [self._pictured[place] for place in sorted(needed)]

    def _advice(self) -> str:
        plan, tasks = self.job.plan, self.job.plan.tasks
        advice = "To cut it, lower `max_samples`, or set `time_budget`, `device` or `workers`."
        if not tasks:
            return advice
        by_category = {
            metric.category: [t for t in tasks if plan.metrics[t[1]].category != metric.category]
            for metric in plan.metrics.values()
        }
        by_explainer = {label: [task for task in tasks if task[0] != label] for label, _ in tasks}
        savings = []
        for option, rests in (("metrics", by_category), ("explainers", by_explainer)):
            name = min(rests, key=lambda name: plan.passes(rests[name]))
            if any(label not in plan.controls for label, _ in rests[name]):
                savings.append(f"{1 - plan.passes(rests[name]) / plan.passes(tasks):.0%} without {name} in `{option}`")
        return advice + (f" It would save about {', or '.join(savings)}." if savings else "")

    def _note_what_is_missing(self) -> None:
        verbs = {
            "predict": "predicted",
            "main": "explained",
            "masked": "localised",
            "top_up": "explained for small groups",
        }
        short = [
            f"{count:,} of {len(rows):,} rows {verbs[phase]}"
            for phase, rows in self.phases.items()
            if (count := int(self._finished[phase][rows].sum())) < len(rows)
        ]
        if short:
            cause = "Stopped by `time_budget`" if self.finished.error is None else stopped_by(self.finished.error)
            self.finished.partial = f"{cause}, with {', '.join(short)}."
