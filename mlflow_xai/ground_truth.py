"""Folders of heatmaps against folders of masks, in the files of the CLEVR-XAI evaluation (Arras et al., 2022)."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mlflow_xai.core import overlap
from mlflow_xai.core.errors import InputError, first_line, listing

FORMULAS = {"rank": overlap.rank_accuracy, "mass": overlap.mass_accuracy}
_FIXED_ORDER = ("max-norm", "l2-norm,sq", "l2-norm", "l1-norm", "sum,abs", "sum,pos")
_PAIRS_IN_A_TASK = 50
_CELL, _FOOTER = 17, 38
_METRIC_LINE = "Relevance accuracy metric:".ljust(_FOOTER)


@dataclass(frozen=True)
class Scored:
    metric: str
    indices: list[str]
    scores: np.ndarray
    """(pairs, poolings), NaN where undefined."""

    @property
    def statistics(self) -> dict[str, dict[str, float | None]]:
        return {pooling: overlap.describe(column) for pooling, column in zip(overlap.POOLINGS, self.scores.T)}

    @property
    def undefined(self) -> dict[str, int]:
        return dict(zip(overlap.POOLINGS, np.isnan(self.scores).sum(0).tolist()))


def check_name(folder: Path, name: str, metric: str) -> None:
    """The files' names do not say which metric they hold, so one metric's could replace the other's."""
    if Path(name).name != name:
        raise InputError(f"--name {name!r} starts the files' names, so it cannot hold a folder.")
    for table in (folder / f"{name}_{suffix}.txt" for suffix in ("FIXED", "ORDERED")):
        text = table.read_text(encoding="utf-8", errors="replace") if table.is_file() else ""
        for other in FORMULAS.keys() - {metric}:
            if _METRIC_LINE + other in text:
                raise InputError(
                    f"{folder} holds {other} results named {name!r}, which these would overwrite. Give another name, "
                    f"as in --name {name}_{metric}, or another folder."
                )


def chosen_indices(heatmaps: Path, file: Path | None) -> list[str]:
    """The indices in the file, one a line, or else those of all heatmaps."""
    if file is None:
        found = sorted(
            (path.stem for path in heatmaps.glob("*.npy") if not path.name.startswith(".")), key=lambda i: (len(i), i)
        )
    else:
        try:
            found = file.read_text(encoding="utf-8-sig").split()
        except UnicodeDecodeError:
            raise InputError(f"{file} is not UTF-8 text. Save it again as UTF-8.") from None
    if not found:
        raise InputError(f"{file} lists no index." if file else f"{heatmaps} holds no <index>.npy file.")
    return list(dict.fromkeys(found))


def score(heatmaps: Path, masks: Path, indices: Sequence[str], metric: str) -> Scored:
    """Checks every file's header, then scores one pair at a time on each core."""
    pairs = _Pairs(heatmaps, masks, metric)
    if missing := [str(path) for index in indices for path in pairs.files(index) if not path.is_file()]:
        raise InputError(f"Missing: {listing(missing)}. Each index needs a heatmap and a mask.")
    with ProcessPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        each: Any = partial(pool.map, chunksize=_PAIRS_IN_A_TASK) if len(indices) > 4 * _PAIRS_IN_A_TASK else map
        for _ in each(pairs.check, indices):
            pass
        scores = np.fromiter(each(pairs.score, indices), np.dtype((float, len(overlap.POOLINGS))))
    return Scored(metric, list(indices), scores)


@dataclass(frozen=True)
class _Pairs:
    heatmaps: Path
    masks: Path
    metric: str

    def files(self, index: str) -> tuple[Path, Path]:
        return self.heatmaps / f"{index}.npy", self.masks / f"{index}.npy"

    def check(self, index: str) -> None:
        heatmap, mask = self.files(index)
        shapes = _shape(heatmap), _shape(mask)
        if len(shapes[0]) != 3 or 0 in shapes[0] or shapes[0][1:] != shapes[1]:
            raise InputError(
                f"{heatmap} has shape {shapes[0]} and {mask} has {shapes[1]}. They must be (C, H, W) and (H, W)."
            )

    def score(self, index: str) -> list[float]:
        files = self.files(index)
        heatmap, mask = np.load(files[0]).astype(np.float64, copy=False), np.load(files[1])
        if mask.dtype != bool and not ((mask == 0) | (mask == mask.max())).all():
            raise InputError(
                f"{files[1]} holds more than two values. A mask is true on the object, and false elsewhere."
            )
        if not np.isfinite(heatmap.sum()):
            raise InputError(f"{files[0]} holds NaN or infinite values. Mend it, or leave its index out.")
        maps, objects = heatmap.reshape(1, len(heatmap), -1), mask.reshape(1, -1).astype(bool, copy=False)
        return [FORMULAS[self.metric](pool(maps), objects)[0] for pool in overlap.POOLINGS.values()]


def _shape(path: Path) -> tuple[int, ...]:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, OSError, EOFError) as error:
        raise InputError(f"{path} is not a plain .npy array ({first_line(error)}). Save it with numpy.save.") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{path} holds {array.dtype}, and must hold real numbers.")
    return array.shape


def write(scored: Scored, folder: Path, name: str) -> list[Path]:
    """The four files."""
    statistics = scored.statistics
    falling = sorted(statistics, key=lambda pooling: -(statistics[pooling]["mean"] or 0))
    points = (
        f"{json.dumps(index)}: {json.dumps(dict(zip(overlap.POOLINGS, row.tolist()))).replace('NaN', 'null')}"
        for index, row in zip(scored.indices, scored.scores)
    )
    contents = {
        "datapoint": "{" + ",\n".join(points) + "}\n",
        "statistic": json.dumps(statistics, indent=1) + "\n",
        "ORDERED.txt": table(scored, falling, list(overlap.STATISTICS)),
        "FIXED.txt": table(scored, _FIXED_ORDER, ["mean", "std", "median"], bracketed="std"),
    }
    for suffix, content in contents.items():
        (folder / f"{name}_{suffix}").write_text(content, encoding="utf-8")
    return [folder / f"{name}_{suffix}" for suffix in contents]


def table(scored: Scored, poolings: Sequence[str], columns: list[str], bracketed: str = "") -> str:
    statistics = scored.statistics

    def cell(pooling: str, column: str) -> str:
        value = statistics[pooling][column]
        text = "nan" if value is None else f"{value:.2f}"
        return f"({text})" if column == bracketed else text

    rows = [
        ["pooling_type", *columns],
        *([pooling, *(cell(pooling, column) for column in columns)] for pooling in poolings),
    ]
    lines = ["".join(text.ljust(_CELL) for text in row) for row in rows]
    metric = _METRIC_LINE + scored.metric
    count = "Statistics computed over data points:".ljust(_FOOTER) + str((~np.isnan(scored.scores)).any(1).sum())
    return "\n".join([*lines, "", "", metric, "", count, ""])
