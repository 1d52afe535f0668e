"""Results and comparisons as short tables of text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mlflow_xai.core.results import Results
from mlflow_xai.report.wording import chance, number, shortened, skips, span

if TYPE_CHECKING:
    from mlflow_xai.comparison import Comparison

_MARKS = {"better": " +", "no better": " =", "worse": " -"}
_MOST_FAIRNESS_ROWS = 30


def aligned(rows: Sequence[Sequence[str]]) -> str:
    rows = [[shortened(cell, 80) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def table(results: Results) -> str:
    record, data = results.record, results.record["data"]
    scores = [
        f"{name.rpartition('/')[2]} {number(v)}" for name, v in results.metrics.items() if is_model_key(name, record)
    ]
    explained = [f"{data['explained']:,} explained"] if record["summary"] else []
    blocks = [", ".join([f"xai: {data['rows']:,} rows", *explained, *scores])]
    if results.partial:
        blocks.append(f"Partial result. {results.partial}")
    if record["summary"]:
        cells = {
            (row["metric"], row["explainer"]): number(row["mean"]) + _MARKS.get(row["verdict"], "")
            for row in record["summary"]
        }
        labels = list(record["explainers"])
        rows = [
            [name, record["about"][name]["better"], *(cells.get((name, label), "") for label in labels)]
            for name in dict.fromkeys(row["metric"] for row in record["summary"])
        ]
        legend = (
            "\nAgainst a random map: + better, = no better, - worse."
            if any(r["verdict"] for r in record["summary"])
            else ""
        )
        blocks.append(aligned([["metric", "better", *labels], *rows]) + legend)
    gaps = [row for row in record["fairness"] if "slice" not in row and "/" not in row["metric"]]
    if gaps:
        rows = [
            [r["attribute"], r["metric"], number(r["value"]), span(r["ci_low"], r["ci_high"]), chance(r["p_value"])]
            for r in gaps
        ]
        more = f"\n{len(rows) - _MOST_FAIRNESS_ROWS} more are in Results.fairness." * (len(rows) > _MOST_FAIRNESS_ROWS)
        blocks.append(
            aligned([["attribute", "fairness", "value", "95% interval", ""], *rows[:_MOST_FAIRNESS_ROWS]]) + more
        )
    if record["skipped"]:
        blocks.append(
            "\n".join(f"Skipped {shortened(s['what'], 400)}: {s['reason']} {s['remedy']}" for s in skips(record))
        )
    return "\n\n".join(blocks)


def is_model_key(name: str, record: dict) -> bool:
    return name.startswith(f"{record['options']['metric_prefix']}model/")


def differences(comparison: Comparison) -> str:
    (_, first, _), *others = comparison.runs
    blocks = []
    for run, name, results in others:
        rows = [
            [
                r.key,
                number(r.before),
                number(r.after),
                number(r.difference),
                span(r.ci_low, r.ci_high),
                chance(r.p_value),
                r.verdict,
            ]
            for r in comparison.table[comparison.table["run"] == run].itertuples()
        ]
        header = ["key", "before", "after", "difference", "95% interval", "", ""]
        partial = f" (partial: {results.partial})" if results.partial else ""
        blocks.append(f"{name}{partial} against {first}\n{aligned([header, *rows])}")
    return "\n\n".join(blocks)
