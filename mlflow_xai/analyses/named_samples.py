"""What do the explanations of the samples that `show` names look like?"""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from mlflow_xai.core.keys import safe
from mlflow_xai.core.results import Analysis, Row

if TYPE_CHECKING:
    from mlflow_xai.engine.context import Context


@dataclass(frozen=True)
class NamedSamples(Analysis):
    """They are explained apart from the seeded draw, so that choosing them moves no mean."""

    position = 25

    named_samples: list[Row] = field(default_factory=list)
    """More of the index of `Results.pictures`. Each entry has its own scores."""

    @classmethod
    def run(cls, context: Context) -> Self:
        from mlflow_xai.engine.job import Work
        from mlflow_xai.engine.pictures import named_rows

        job, names, truth, index = context.job, context.class_names, context.outcomes.truth, list[Row]()
        if job is None or context.summary is None:
            return cls()
        rows = named_rows(context.samples, context.options.show)
        job = replace(job, shown=rows, options=job.options.model_copy(update={"heatmaps": 1}))
        for place, row in enumerate(rows.tolist()):
            context.before_calling_model()
            (done,) = job.run(Work("main", rows[[place]]))
            sample = row if context.samples.ids is None else context.samples.ids[row]
            entry: Row = {"file": f"named-{place + 1}-sample-{safe(sample)}.png", "sample": sample, "role": "named"}
            if row not in done.pictures:
                continue
            if names and truth is not None:
                entry["label"] = names[truth[row]]
            if names and job.model:
                entry["explained"] = names[done.values["target",][0]]
            scores: dict[str, Row] = {}
            for (kind, *task), values in done.values.items():
                if kind == "score":
                    scores.setdefault(task[0], {})[task[1]] = values[0]
            index.append(entry | {"scores": scores})
            context.summary.pictures[entry["file"]] = done.pictures[row]
        return cls(index)
