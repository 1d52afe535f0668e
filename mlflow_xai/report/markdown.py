"""Findings and decisions as Markdown, for a run's description and for a pull request."""

import re

from mlflow_xai.core.results import Results
from mlflow_xai.core.wording import number
from mlflow_xai.report.decision import Outcome
from mlflow_xai.report.wording import shortened, span

# Markup, and what MLflow and GitHub turn into links, mentions and emoji. An underscore within a word is safe.
_ACTIVE = re.compile(r"[\\`*\[\]<>&|~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def escaped(text: object, most: int = 2000) -> str:
    """The text on one line, with character references, which every dialect shows as they are meant."""
    return _ACTIVE.sub(lambda found: f"&#{ord(found[0])};", shortened(text, most))


def findings(results: Results, link: str, room: int) -> str:
    """The link to the report, and as many of the findings as fit into that many characters."""
    lines = [f"**Findings** of mlflow-xai. [Open the report]({link}) for the evidence.", ""]
    lines += [f"**This result is partial.** {escaped(results.partial, 300)}", ""] if results.partial else []
    for place, finding in enumerate(results.ranked_findings):
        label = f"**{finding.label.upper()}**" if finding.level == "problem" else finding.label.capitalize()
        line, rest = f"- {label}: {escaped(finding.claim)}", len(results.ranked_findings) - place
        more = f"- {rest} more in the report."
        if len("\n".join([*lines, line, more])) > room:
            return "\n".join([*lines, more])
        lines.append(line)
    return "\n".join(lines)


def comparison(outcome: Outcome) -> str:
    blocks = [f"## {escaped(outcome.headline)}", _table(outcome.table)] if outcome.ranking else []
    for decision in outcome.decisions:
        blocks.append(f"### {escaped(decision.headline)}")
        points = [(escaped(point.text), point.alarming) for point in decision.points]
        blocks.append("\n".join(f"- **{text.strip()}**" if alarming else f"- {text}" for text, alarming in points))
        rows = [
            [
                row["key"],
                number(row["before"]),
                number(row["after"]),
                span(row["ci_low"], row["ci_high"]),
                row["verdict"],
            ]
            for row in decision.challenger.notable
        ]
        header = ["key", decision.first, decision.name, "95% interval of the change", "verdict"]
        if rows:
            blocks += ["<details><summary>The scores that changed</summary>", _table([header, *rows]), "</details>"]
    return "\n\n".join(blocks) + "\n"


def _table(rows: list[list[str]]) -> str:
    header, *lines = (f"| {' | '.join(map(escaped, row))} |" for row in rows)
    return "\n".join([header, "| --- " * len(rows[0]) + "|", *lines])
