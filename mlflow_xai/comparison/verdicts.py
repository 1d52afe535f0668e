"""A verdict for each key and each problem of two runs."""

import math

from mlflow_xai.analyses.explanation_quality import ExplanationQuality
from mlflow_xai.comparison.compatibility import reads_other_columns
from mlflow_xai.comparison.keys import KeyChange, audit_rows, harm_to_group, key_changes, unprefixed
from mlflow_xai.core.findings import Finding
from mlflow_xai.core.keys import key
from mlflow_xai.core.results import PROBLEMS, Results, Row
from mlflow_xai.core.statistics import holm, verdict
from mlflow_xai.report.decision import NO_CHANGE, NOT_JUDGED, VANISHED, ChangedProblem

COLUMNS = ["run", "key", "difference", "ci_low", "ci_high", "p_value", "before", "after", "verdict", "reason"]
_ROUNDING = 1e-5
"""One model's figures differ by less than this share between devices and batch sizes."""


def judged_changes(first: Results, other: Results) -> tuple[list[Row], list[ChangedProblem]]:
    """All tests of keys and of problems share one correction, and so one chance of a false alarm."""
    before, after, prefix = unprefixed(first), unprefixed(other), first.run.metric_prefix
    found, explained = key_changes(first, other), not reads_other_columns(first, other)
    old, new = (
        {(it.topic, it.subject): it for it in run.ranked_findings if it.label in ("problem", "accepted")}
        for run in (first, other)
    )
    deciding = {}
    for problem, finding in (old | new).items():
        own = dict(harm_to_group(finding, first, other)) if (problem in old) != (problem in new) else {}
        found |= own
        deciding[problem] = [*own, *_deciding(finding, other if problem in new else first)]
    tests = {name: it.change for name, it in found.items() if it.change and it.directed and not it.judged_by}
    corrected = dict(zip(tests, holm([change.p_of_gain for change in tests.values()])))

    def judged(name: str) -> tuple[str, str]:
        if name not in found or not found[name].directed:
            return "", "" if explained else "The runs read different input columns."
        if name in before and name not in after and name not in tests:
            return VANISHED, "It is skipped, undefined or not asked for."
        known, change = found[name], tests.get(name)
        if known.judged_by:
            return judged(known.judged_by)[0], f"This is the verdict of {prefix}{known.judged_by}."
        rounding = _ROUNDING * max(abs(before.get(name, 0)), abs(after.get(name, 0)), known.unit)
        if change and abs(change.gain) <= rounding:
            return NO_CHANGE, ""
        if change and not math.isnan(change.p_of_gain):
            return verdict(change.gain, corrected[name], NO_CHANGE), ""
        # What moved for the better needs no test to show that it is not worse.
        return NO_CHANGE if change and change.gain > 0 else NOT_JUDGED, known.why_untested

    problems = []
    for problem, finding in (new | old | new).items():  # the later run's come first, in its own words
        if finding.level != "problem":
            continue
        verdicts = {judged(each)[0] for each in deciding[problem] if each in tests}
        keys = [prefix + each for each in deciding[problem]]
        problems.append(_changed(finding, problem in old, problem in new, verdicts, keys))
    rows = []
    # A key that only the later run has counts where it can be tested, since a small group may have come to set a gap.
    for name in [*before, *(name for name in after if name not in before and name in tests)]:
        was, now, known = before.get(name, math.nan), after.get(name, math.nan), found.get(name, KeyChange())
        row = dict.fromkeys(COLUMNS[1:], math.nan) | (vars(known.change) if known.change else {})
        row |= {"key": prefix + name, "before": was, "after": now, "about": known.about}
        row["difference"] = now - was if known.difference is None else known.difference
        outcome = _of_problems(problems, name in after) if name == PROBLEMS else judged(name)
        rows.append(row | dict(zip(("verdict", "reason"), outcome)))
    return rows, problems


def _changed(finding: Finding, before: bool, after: bool, verdicts: set[str], keys: list[str]) -> ChangedProblem:
    if before and after:
        return ChangedProblem(finding, "stays", False, keys)
    if after:
        return ChangedProblem(finding, "new" if verdicts else "unchecked before", "worse" in verdicts, keys)
    return ChangedProblem(finding, "gone" if verdicts else "unchecked now", "better" in verdicts, keys)


def _of_problems(problems: list[ChangedProblem], counted: bool) -> tuple[str, str]:
    """The verdict of their count. No number of problems that are gone makes up for a new one."""
    clear = {problem.change for problem in problems if problem.clear}
    if not counted:
        return VANISHED, "The run is partial, or checked nothing."
    if "new" in clear:
        return "worse", "A problem is new."
    return ("better", "A problem is gone.") if clear else (NO_CHANGE, "")


def _deciding(finding: Finding, results: Results) -> list[str]:
    """The keys and measures whose change shows whether that problem came or went by more than chance."""
    for analysis in results.analyses:
        if (measures := analysis.measures(results)) and finding.claim in (
            it.claim for it in analysis.findings(results)
        ):
            return list(analysis.deciding(finding) or measures)
    if finding.topic == "explainer":
        about = results[ExplanationQuality].about
        names = [name for name in about if about[name].category in ("faithfulness", "randomisation")]
        return [key("xai", name + end, finding.subject) for name in names for end in ("", "_gain")]
    kinds = {"performance": None, "fairness": False, "explanation_gap": True}
    rows = {
        name: row.get("of", row["attribute"])
        for name, row in audit_rows(results).items()
        if kinds.get(finding.topic, "") == (row["attribute"] and row["metric"].startswith("explanation_gap/"))
    }
    return [name for name, of in rows.items() if f"{finding.subject}=".startswith(f"{of}=")] or list(rows)
