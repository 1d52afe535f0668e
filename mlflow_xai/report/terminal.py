"""Results and comparisons as short tables of text."""

import textwrap
from collections.abc import Sequence

import pandas as pd

from mlflow_xai.analyses.explanation_quality import ExplanationQuality
from mlflow_xai.analyses.fairness import Fairness
from mlflow_xai.analyses.performance import Performance
from mlflow_xai.core.findings import Finding
from mlflow_xai.core.results import Results
from mlflow_xai.core.wording import number
from mlflow_xai.report.wording import chance, shortened, skips, span

_MARKS = {"better": " +", "no better": " =", "worse": " -"}
_MOST_FAIRNESS_ROWS = 30


def aligned(rows: Sequence[Sequence[str]]) -> str:
    rows = [[shortened(cell, 80) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _finding(finding: Finding) -> str:
    """With its evidence where the reader has something to do."""
    text = f"{finding.claim} [{finding.topic}: {finding.subject}]"
    text += f" {finding.evidence}" if finding.level != "ok" else ""
    return textwrap.fill(
        shortened(text, 2000),
        120,
        initial_indent=f"{finding.label.upper():11}",
        subsequent_indent=" " * 11,
        break_on_hyphens=False,
    )


def table(results: Results) -> str:
    quality, data = results[ExplanationQuality], results.run.data
    scores = [f"{name} {number(figure.value)}" for name, figure in results[Performance].performance.items()]
    explained = [f"{data.explained:,} explained"] if quality.summary else []
    blocks = [", ".join([f"xai: {data.rows:,} rows", *explained, *scores])]
    if results.partial:
        blocks.append(f"Partial result. {results.partial}")
    blocks.append("\n".join(map(_finding, results.ranked_findings)))
    if quality.summary:
        cells = {
            (row["metric"], row["explainer"]): number(row["mean"]) + _MARKS.get(row["verdict"], "")
            for row in quality.summary
        }
        labels = list(quality.explainers)
        rows = [
            [name, quality.about[name].better, *(cells.get((name, label), "") for label in labels)]
            for name in dict.fromkeys(row["metric"] for row in quality.summary)
        ]
        legend = (
            "\nAgainst a random map: + better, = no better, - worse."
            if any(r["verdict"] for r in quality.summary)
            else ""
        )
        blocks.append(aligned([["metric", "better", *labels], *rows]) + legend)
    gaps = [row for row in results[Fairness].fairness if "slice" not in row]
    if gaps:
        rows = [
            [r["attribute"], r["metric"], number(r["value"]), span(r["ci_low"], r["ci_high"]), chance(r["p_value"])]
            for r in gaps
        ]
        more = f"\n{len(rows) - _MOST_FAIRNESS_ROWS} more are in Results.fairness." * (len(rows) > _MOST_FAIRNESS_ROWS)
        blocks.append(
            aligned([["attribute", "fairness", "value", "95% interval", ""], *rows[:_MOST_FAIRNESS_ROWS]]) + more
        )
    if results.run.skipped:
        blocks.append(
            "\n".join(f"Skipped {shortened(s['what'], 400)}: {s['reason']} {s['remedy']}" for s in skips(results))
        )
    return "\n\n".join(blocks)


def differences(runs: list[tuple[str, str, Results]], changes: pd.DataFrame) -> str:
    (_, first, _), *others = runs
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
            for r in changes[changes["run"] == run].itertuples()
        ]
        header = ["key", "before", "after", "difference", "95% interval", "", ""]
        partial = f" (partial: {results.partial})" if results.partial else ""
        blocks.append(f"{name}{partial} against {first}\n{aligned([header, *rows])}")
    return "\n\n".join(blocks)
