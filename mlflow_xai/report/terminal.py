"""Results and comparisons as short tables of text."""

import textwrap
from collections.abc import Sequence

from mlflow_xai.analyses.explanation_quality import ExplanationQuality
from mlflow_xai.analyses.fairness import Fairness
from mlflow_xai.analyses.performance import Performance
from mlflow_xai.core.findings import Finding
from mlflow_xai.core.results import Results
from mlflow_xai.core.wording import number
from mlflow_xai.fairness.metrics import VERSUS
from mlflow_xai.report.decision import NO_CHANGE, Outcome
from mlflow_xai.report.wording import chance, shortened, skips, span

_MARKS = {"better": " +", "no better": " =", "worse": " -"}
_MOST_FAIRNESS_ROWS, _MOST_UNCHANGED_ROWS = 30, 20


def aligned(rows: Sequence[Sequence[str]]) -> str:
    rows = [[shortened(cell, 80) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _finding(finding: Finding) -> str:
    """With its evidence where the reader has something to do."""
    text = f"{finding.claim} [{finding.topic}: {finding.subject}]"
    text += f" {finding.evidence}" if finding.level != "ok" else ""
    return _wrapped(text, f"{finding.label.upper():11}")


def _wrapped(text: str, mark: str = "") -> str:
    indent = " " * len(mark)
    return textwrap.fill(
        shortened(text, 2000), 120, initial_indent=mark, subsequent_indent=indent, break_on_hyphens=False
    )


def _range(counts: list[int]) -> str:
    """A costly explainer may get fewer samples than the others."""
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))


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
        counts: dict[str, list[int]] = {}
        for row in quality.summary:
            counts.setdefault(row["metric"], []).append(row["n"])
        rows = [
            [name, quality.about[name].better, _range(n), *(cells.get((name, label), "") for label in labels)]
            for name, n in counts.items()
        ]
        legend = (
            "\nAgainst a random map: + better, = no better, - worse."
            if any(r["verdict"] for r in quality.summary)
            else ""
        )
        blocks.append(aligned([["metric", "better", "n", *labels], *rows]) + legend)
    # Each attribute's own gaps come before any group's against the reference. What is undefined is among the skips.
    gaps = [row for row in results[Fairness].fairness if "slice" not in row and row["value"] is not None]
    gaps.sort(key=lambda row: row["metric"].startswith(VERSUS))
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


def decisions(outcome: Outcome) -> str:
    blocks = [f"{_wrapped(outcome.headline)}\n{aligned(outcome.table)}"] if outcome.ranking else []
    for decision in outcome.decisions:
        points = [_wrapped(point.text, "  ! " if point.alarming else "  - ") for point in decision.points]
        blocks.append("\n".join([_wrapped(decision.headline), *points]))
    return "\n\n".join(blocks)


def differences(outcome: Outcome) -> str:
    """Each run's keys, the clear changes first."""
    blocks = []
    for decision in outcome.decisions:
        challenger, header = decision.challenger, ["key", "before", "after", "difference", "95% interval", "", ""]
        unchanged = challenger.having(NO_CHANGE) + challenger.having("")
        rows = [
            [
                row["key"],
                *(number(row[name]) for name in ("before", "after", "difference")),
                span(row["ci_low"], row["ci_high"]),
                chance(row["p_value"]),
                row["verdict"],
            ]
            for row in challenger.notable + unchanged[:_MOST_UNCHANGED_ROWS]
        ]
        rest = len(unchanged) - _MOST_UNCHANGED_ROWS
        more = f"\n{rest} more with no clear change are on the page, and in Comparison.table." * (rest > 0)
        blocks.append(f"{_wrapped(f'{decision.name} against {decision.first}')}\n{aligned([header, *rows])}{more}")
    return "\n\n".join(blocks)
