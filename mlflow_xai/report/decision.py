"""What a comparison comes to, in words. The page, the terminal and the Markdown all show these sentences."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mlflow_xai.analyses.fairness import Fairness
from mlflow_xai.analyses.performance import Performance
from mlflow_xai.core.findings import TOPICS, Finding
from mlflow_xai.core.results import Results, Row
from mlflow_xai.core.wording import number, series
from mlflow_xai.fairness.metrics import VERSUS

NO_CHANGE, VANISHED, NOT_JUDGED = "no clear change", "vanished", "cannot be judged"
_PROBLEMS = {
    "shortcut": "a shortcut",
    "object": "a reliance on the background",
    "fairness": "a gap between groups",
    "performance": "a failure to beat a guess",
    "explainer": "an explainer that cannot be trusted",
    "explanation_gap": "poorer explanations for a group",
}
_OF_EXPLANATIONS = ("explainer", "explanation_gap")
_CHANGES = {
    ("new", True): "New problem in {new}",
    ("gone", True): "Gone in {new}",
    ("new", False): "A problem only in {new}, but the change could be chance",
    ("gone", False): "A problem only in {old}, but the change could be chance",
    ("unchecked before", False): "A problem in {new} that could not be compared with {old}",
    ("unchecked now", False): "A problem in {old} that could not be compared with {new}",
    ("stays", False): "A problem in both",
}
_GAPS = ("statistical_parity_difference", "equal_opportunity_difference", "equalized_odds_difference", "mae_difference")
_MOST_ALIKE = 3


class ChangedProblem(NamedTuple):
    finding: Finding
    change: Literal["new", "gone", "stays", "unchecked before", "unchecked now"]
    clear: bool
    """Whether it came or went by more than chance."""
    keys: list[str]
    """Those that it was judged by."""


class Challenger(NamedTuple):
    """A later run against the first."""

    run: str
    rows: list[Row]
    problems: list[ChangedProblem]

    def having(self, *verdicts: str) -> list[Row]:
        return [row for row in self.rows if row["verdict"] in verdicts]

    @property
    def notable(self) -> list[Row]:
        """The rows that a reader must see, those on the decisions first."""
        return sorted(self.having("worse", "better", VANISHED, NOT_JUDGED), key=lambda row: not row["about"])

    def aspects(self, verdict: str) -> list[str]:
        """In what the decisions have that verdict."""
        found = list(dict.fromkeys(row["about"] for row in self.having(verdict) if row["about"]))
        return [name for name in found if not (name.startswith("accuracy by") and "accuracy" in found)]

    def clearly(self, change: str) -> list[str]:
        """The topics of the problems that clearly came or went, the gravest first."""
        topics = {problem.finding.topic for problem in self.problems if problem.change == change and problem.clear}
        return sorted(topics, key=TOPICS.index)


class Point(NamedTuple):
    text: str
    alarming: bool = False


@dataclass(frozen=True)
class Decision:
    first: str
    name: str
    challenger: Challenger
    headline: str
    points: list[Point]


class Rank(NamedTuple):
    name: str
    problems: str
    score: float
    gap: float


@dataclass(frozen=True)
class Outcome:
    names: list[str]
    decisions: list[Decision]
    headline: str
    """Of the ranking, which only three runs or more have."""
    ranking: list[Rank]
    score: str
    """The name of `Rank.score`."""

    @property
    def table(self) -> list[list[str]]:
        """The ranking, with its heading."""
        rows = [
            [str(place), rank.name, rank.problems, number(rank.score), number(rank.gap)]
            for place, rank in enumerate(self.ranking, start=1)
        ]
        return [["rank", "run", "problems", self.score, "worst gap"], *rows]


def decide(runs: list[tuple[str, str, Results]], challengers: list[Challenger]) -> Outcome:
    counts = Counter(name for _, name, _ in runs)
    names = [name if counts[name] == 1 else f"{name} ({run[:8]})" for run, name, _ in runs]
    decisions = []
    for name, (_, _, results), challenger in zip(names[1:], runs[1:], challengers):
        old, new = f"“{names[0]}”", f"“{name}”"
        partial = {who: run.partial for who, run in ((old, runs[0][2]), (new, results)) if run.partial}
        points = [Point(f"{who} is partial. {why}", True) for who, why in partial.items()]
        points += [*_on_problems(challenger, old, new), *_on_keys(challenger, old, new)]
        decisions.append(Decision(names[0], name, challenger, _headline(challenger, old, new, list(partial)), points))
    score = "rmse" if "rmse" in runs[0][2][Performance].performance else "accuracy"
    if len(runs) < 3:
        return Outcome(names, decisions, "", [], score)
    ranking = _ranking(names, [results for _, _, results in runs], challengers, score)
    headline = f"“{ranking[0].name}” ranks first of {len(runs)}, by its problems and then by its {score}."
    if not any(challenger.notable for challenger in challengers):
        headline = f"None of the runs differs clearly from “{names[0]}”, so their order could be chance."
    return Outcome(names, decisions, headline, ranking, score)


def _headline(challenger: Challenger, old: str, new: str, partial: list[str]) -> str:
    """Problems decide first, and then the figures of the decisions. Scores of explanations have no vote."""
    came, went = challenger.clearly("new"), challenger.clearly("gone")
    gains, losses = challenger.aspects("better"), challenger.aspects("worse")
    brings, sheds = (series(_PROBLEMS.get(topic, topic) for topic in topics) for topics in (came, went))
    if came and went and TOPICS.index(went[0]) <= TOPICS.index(came[0]):
        return f"{new} trades one problem for another: it is rid of {sheds}, but has {brings} that {old} has not."
    if came:
        despite = " Its better accuracy does not make up for that." * ("accuracy" in gains and "accuracy" not in losses)
        return f"Keep {old}: {new} has {'new problems' if came[1:] else 'a new problem'}, {brings}.{despite}"
    if partial:
        return f"There is no decision between {old} and {new}, since the run of {series(partial)} is partial."
    if went and went[0] not in _OF_EXPLANATIONS and set(losses) <= {"accuracy"}:
        return f"Prefer {new}: it is rid of a problem of {old}, {sheds}." + " It trades some accuracy for that." * bool(
            losses
        )
    if losses and (gains or went):
        good = series(f"some measures of {name}" if name in losses else name for name in gains) or "its problems"
        bad = series(f"other measures of {name}" if name in gains else name for name in losses)
        return f"{new} trades one thing for another: it is better than {old} in {good}, but worse in {bad}."
    if losses:
        return f"Keep {old}: {new} is worse in {series(losses)}, and its decisions are clearly better in nothing."
    if gains:
        return f"Prefer {new}: it is better than {old} in {series(gains)}, and has no clear new problem."
    if challenger.having("better", "worse"):
        return f"{old} and {new} differ clearly only in the scores of their explanations."
    doubt = " in what could be compared" * bool(challenger.notable)
    return f"Nothing differs clearly between {old} and {new}{doubt}."


def _on_problems(challenger: Challenger, old: str, new: str) -> Iterator[Point]:
    for kind, words in _CHANGES.items():
        lead, alarming = words.format(old=old, new=new), kind == ("new", True)
        for topic in TOPICS:
            alike = [
                it.finding for it in challenger.problems if (it.change, it.clear, it.finding.topic) == (*kind, topic)
            ]
            claims = list(dict.fromkeys(finding.claim for finding in alike))
            if len(claims) > _MOST_ALIKE:
                claims = [f"{claims[0]} The same kind of problem holds for {series(it.subject for it in alike[1:])}."]
            yield from (Point(f"{lead}: {claim}", alarming) for claim in claims)
    if not any(it.change in ("new", "unchecked before") for it in challenger.problems):
        yield Point("No problem is new." if challenger.problems else "Neither run found a problem.")


def _on_keys(challenger: Challenger, old: str, new: str) -> Iterator[Point]:
    rows = [row for row in challenger.rows if row["key"].endswith(("model/accuracy", "model/rmse"))]
    for row in rows:
        what, shown = ("The error (RMSE)", number) if row["key"].endswith("rmse") else ("Accuracy", _percent)
        sure = {
            NO_CHANGE: "That is no clear change.",
            "better": "That is clearly better.",
            "worse": "That is clearly worse.",
        }
        figures = f"{shown(row['before'])} for {old} and {shown(row['after'])} for {new}"
        yield Point(f"{what} is {figures}. {sure.get(row['verdict'], 'The change cannot be judged.')}")
    if not rows:
        yield Point("Accuracy was not compared, since that needs labels and predictions in both runs.")
    for verdict in ("worse", "better"):
        by_topic: dict[str, list[str]] = {}
        for row in challenger.having(verdict):
            if row["about"].startswith("fairness"):
                *_, outer, group, name = row["key"].split("/")
                whose = f" for {group}" * (outer == VERSUS)
                by_topic.setdefault(row["about"], []).append(name.replace("_", " ") + whose)
        for topic, names in by_topic.items():
            yield Point(f"In {topic}, {new} is clearly {verdict}: {series(dict.fromkeys(names), 4)}.")
    if any(not row["about"] and "/headline/" not in row["key"] for row in challenger.having("better", "worse")):
        yield Point(
            "Some scores of the explanations differ too. They grade the heatmaps, so they do not choose the model."
        )
    if unknown := challenger.having(VANISHED, NOT_JUDGED):
        keys = series((row["key"] for row in unknown), _MOST_ALIKE)
        yield Point(f"Scores that have vanished or cannot be judged: {keys}.", True)


def _percent(share: float) -> str:
    return "undefined" if math.isnan(share) else f"{share:.1%}"


def _ranking(names: list[str], runs: list[Results], challengers: list[Challenger], score: str) -> list[Rank]:
    """Whole runs come first, then those with no clear new problem, with fewer grave problems, and a better score."""
    gaps = [
        {(row["attribute"], row["metric"]): row["value"] for row in run[Fairness].fairness if "slice" not in row}
        for run in runs
    ]
    shared = [name for name in gaps[0] if name[1] in _GAPS and all(name in own for own in gaps)]
    ranked = []
    for name, run, own, challenger in zip(names, runs, gaps, [None, *challengers]):
        topics = [finding.topic for finding in run.ranked_findings if finding.level == "problem"]
        figure = run[Performance].performance.get(score)
        value = figure.numbers()[0] if figure else math.nan
        gap = max((abs(own[each]) for each in shared if own[each] is not None), default=math.nan)
        found = ", ".join(f"{topic}: {count}" for topic, count in Counter(topics).items()) or "none"
        grave = [topics.count(topic) for topic in TOPICS if topic not in _OF_EXPLANATIONS]
        loss = math.inf if math.isnan(value) else value if score == "rmse" else -value
        order = bool(run.partial), bool(challenger and challenger.clearly("new")), grave, loss
        ranked.append((order, Rank(name, f"{found} (partial run)" if run.partial else found, value, gap)))
    return [rank for _, rank in sorted(ranked, key=lambda entry: entry[0])]
