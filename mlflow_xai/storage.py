"""Results as a folder of files, which is what a run stores. `docs/storage.md` gives the format."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from mlflow_xai import analyses
from mlflow_xai.analyses.explanation_quality import ExplanationQuality
from mlflow_xai.core.results import RunInfo, Scores, typed
from mlflow_xai.migrations import migrated
from mlflow_xai.report import figures, heatmaps, page
from mlflow_xai.results import Results

SUMMARY, SAMPLES, HEATMAPS, FIGURES = "summary.json", "samples.json", "heatmaps", "figures"
_ROWS_AT_ONCE = 2**16


def write(results: Results, folder: Path, origin: Mapping[str, str] | None = None) -> None:
    """`origin` heads the report."""
    write_numbers(results, folder)
    write_pictures(results, folder, origin)


def write_numbers(results: Results, folder: Path) -> None:
    """All that `read` needs."""
    (folder / SUMMARY).write_text(json.dumps(results.record, indent=1, allow_nan=False), encoding="utf-8")
    with (folder / SAMPLES).open("w", encoding="utf-8") as file:
        file.writelines(_table(results))
    config = yaml.safe_dump(results.run.options, sort_keys=False, default_flow_style=None, allow_unicode=True)
    (folder / "config.yaml").write_text(config, encoding="utf-8")
    if poolings := results[ExplanationQuality].poolings:
        table = pd.DataFrame(poolings).to_json(orient="split", index=False, double_precision=15)
        (folder / "poolings.json").write_text(table, encoding="utf-8")
    for analysis in results.analyses:
        _save(folder / FIGURES, analysis.images)


def _save(folder: Path, images: dict[str, bytes]) -> None:
    for name, image in images.items():
        folder.mkdir(exist_ok=True)
        (folder / Path(name).name).write_bytes(image)


def write_pictures(results: Results, folder: Path, origin: Mapping[str, str] | None = None) -> None:
    _save(folder / HEATMAPS, heatmaps.draw(results))
    for drawn in (figures.draw(results), *(analysis.figures for analysis in results.analyses)):
        _save(folder / FIGURES, drawn)
    (folder / "report.html").write_text(page.report(results, origin), encoding="utf-8")


def _table(results: Results) -> Iterator[str]:
    """The scores in the layout of MLflow's tables, a piece at a time."""
    clustered = any(scores.clusters is not None for scores in results.scores.values())
    columns = ["sample", "explainer", "metric", "value", *(["cluster"] if clustered else [])]
    yield f'{{"columns": {json.dumps(columns)}, "data": ['
    separator = "\n"
    for names, scores in results.scores.items():
        middle = json.dumps(names)[1:-1]
        for start in range(0, len(scores.values), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            samples = scores.samples[part].tolist()
            samples = samples if scores.samples.dtype.kind in "iu" else map(json.dumps, samples)
            cells = json.dumps(scores.values[part].tolist())[1:-1].replace("NaN", "null").split(", ")
            if scores.clusters is not None:
                cells = [f"{cell}, {cluster}" for cell, cluster in zip(cells, scores.clusters[part].tolist())]
            yield separator + ",\n".join([f"[{sample}, {middle}, {cell}]" for sample, cell in zip(samples, cells)])
            separator = ",\n"
    yield "]}\n"


def read(fetch: Callable[[str], Path]) -> Results:
    """The results whose files `fetch(name)` gives."""
    record = migrated(json.loads(fetch(SUMMARY).read_bytes()))
    stored = json.loads(fetch(SAMPLES).read_bytes())
    table = pd.DataFrame(stored["data"], columns=stored["columns"])
    empty = Scores(np.zeros(0, dtype=np.int64), np.zeros(0))
    scores = {(row["explainer"], row["metric"]): empty for row in record["summary"]}
    for names, rows in table.groupby(["explainer", "metric"], sort=False):
        clusters = rows["cluster"].to_numpy() if "cluster" in rows else None
        scores[names] = Scores(rows["sample"].to_numpy(), rows["value"].to_numpy(float, na_value=np.nan), clusters)
    indices = {name: record.get(name, []) for name in ("heatmaps", "named_samples")}
    folder = fetch(HEATMAPS) if any(indices.values()) else Path()
    files = {entry["file"]: folder / Path(entry["file"]).name for index in indices.values() for entry in index}
    # A rescue may have saved the numbers alone.
    record |= {name: [entry for entry in index if files[entry["file"]].is_file()] for name, index in indices.items()}
    found = []
    for kind in analyses.kinds():
        names = record["images"].get(kind.__name__, [])
        found.append(kind.read(record, {name: fetch(f"{FIGURES}/{Path(name).name}").read_bytes() for name in names}))
    pictures: dict[str, Any] = {name: file.read_bytes() for name, file in files.items() if file.is_file()}
    return Results(typed(RunInfo, record), found, scores, pictures, record["metrics"])
