"""The audit of one attribute, or of one slice of it: rows for the tables of groups, gaps, buckets and skips."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from mlflow_xai.core.errors import Need, Skip, listing
from mlflow_xai.core.results import Row
from mlflow_xai.core.streams import seed_for
from mlflow_xai.fairness import counts, performance
from mlflow_xai.fairness.attributes import Attribute
from mlflow_xai.fairness.buckets import Buckets
from mlflow_xai.fairness.gaps import Gap, gap, sets_gaps
from mlflow_xai.fairness.metrics import (
    CLASSIFICATION,
    FAIRNESS,
    REGRESSION,
    SWAP,
    THEIL,
    VERSUS,
    WITH_SCORES,
    four_fifths,
)
from mlflow_xai.fairness.population import (
    NO_FAVORABLE_LABEL,
    NO_LABELS,
    Population,
    group_names,
    only_listed,
    too_few_groups,
)
from mlflow_xai.fairness.resampling import Estimate, Rows, interval
from mlflow_xai.fairness.withholding import FEWEST_ROWS, WITHHELD


@dataclass
class Tables:
    fairness: list[Row] = field(default_factory=list)
    groups: list[Row] = field(default_factory=list)
    buckets: list[Row] = field(default_factory=list)
    skipped: list[Row] = field(default_factory=list)


class Audit:
    def __init__(
        self, whole: Attribute, population: Population, usable: np.ndarray, where: Row, with_scores: bool = True
    ) -> None:
        """It reads the listed groups alone. `where` holds the cells that begin each of its rows in the tables."""
        attribute, population = only_listed(whole, population, usable)
        self.attribute, self.population, self.where = attribute, population, where
        self.all_listed = len(attribute.groups) == len(whole.groups)
        self.pair = attribute.pair if self.all_listed else None
        # A slice's rows add up to the size that is listed for it.
        self.withheld = (usable.sum() if "slice" in where else len(usable)) - len(attribute.codes)
        self.sizes = np.bincount(attribute.codes)
        self.large = self.sizes >= population.min_group_size
        self.generator = np.random.default_rng(seed_for(population.seed, "fairness"))
        self.rates: dict[str, Estimate] = {}
        self.values: dict[str, np.ndarray] = {}
        self.recalls: dict[str, list[np.ndarray]] = {}
        self.counts: counts.Counts | None = None
        if attribute.groups:
            self._measure(with_scores and population.outcomes.logits is not None)
        self.sets_gaps = {name: sets_gaps(rate, self.sizes, self.large) for name, rate in self.rates.items()}

    def _measure(self, with_scores: bool) -> None:
        population, outcomes = self.population, self.population.outcomes
        both = outcomes.truth is not None and outcomes.predicted is not None
        uneven = population.weights is not None and np.ptp(population.weights) > 0
        self.weights = population.weights if uneven else None
        simple = not uneven and population.clusters is None
        rows = None if simple and not with_scores and outcomes.classes else self._rows(self.attribute.codes)
        if outcomes.classes is not None:
            self._count(None if simple else rows)
        if rows and both and outcomes.classes is None:
            self.rates, self.values = performance.errors(rows, outcomes)
        elif rows and both and with_scores:
            rates, values = performance.from_scores(rows, outcomes, population.positive)
            self.rates, self.values = self.rates | rates, self.values | values

    def _rows(self, groups: np.ndarray) -> Rows:
        return Rows(groups, groups.max() + 1, self.weights, self.population.clusters, self.generator)

    def _tally(self, cells: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        return counts.tally(self.attribute.codes, len(self.sizes), cells, width, self.weights, self.population.clusters)

    def _count(self, rows: Rows | None) -> None:
        outcomes, positive = self.population.outcomes, self.population.positive
        truth, predicted, classes = outcomes.truth, outcomes.predicted, outcomes.classes or []
        names = counts.rate_names(truth is not None, predicted is not None, positive is not None)
        if not names or (truth is None and predicted is None):
            return
        self.cells = counts.cells_of(truth, predicted, positive)
        self.counts = counts.Counts(
            *self._tally(self.cells, len(counts.CELLS)), counts.possible_cells(names, len(classes))
        )
        by_label = None
        if truth is not None and predicted is not None:
            sums = self._tally(2 * truth + (truth == predicted), 2 * len(classes))
            by_label, variances = (table.reshape(len(self.sizes), -1, 2) for table in sums)
            if len(classes) > 2:
                found = performance.recalls(by_label, variances)
                present = np.flatnonzero(by_label.sum((0, 2)))
                self.recalls = {f"recall_{classes[which]}": [part[:, which] for part in found] for which in present}

        def rates(cells: np.ndarray, table: counts.Counts, names: list[str]) -> dict[str, Estimate]:
            if rows is None:
                return counts.counted(table, names, by_label, self.generator)
            return counts.resampled(rows, cells, names, truth)

        self.rates = rates(self.cells, self.counts, names)
        if by_label is not None and len(positive or ()) > 1:
            # One good outcome in the place of another is a true positive, and yet a mistake.
            cells, possible = counts.cells_of(truth, predicted, None), counts.possible_cells(["accuracy"], len(classes))
            self.rates |= rates(cells, counts.Counts(*self._tally(cells, len(counts.CELLS)), possible), ["accuracy"])
            self.values["accuracy"] = np.equal(truth, predicted).astype(float)

    def write(self, tables: Tables, wanted: Collection[str]) -> None:
        outcomes = self.population.outcomes
        offered = REGRESSION if outcomes.classes is None else CLASSIFICATION
        scored = [name for name, metric in WITH_SCORES.items() if metric.rates[0] in self.rates]
        names = [name for name in wanted or [*offered, *scored] if name != SWAP]
        for name in names:
            skip = self.lacking(name)
            if skip is None:
                found = self._gap(name)
                tables.fairness.append(self.where | {"metric": name} | found._asdict())
                if np.isnan(found.value):
                    skip = self._why_undefined(name)
                elif name == "disparate_impact":
                    everyone = self.all_listed and self.sets_gaps["selection_rate"].all()
                    tables.fairness[-1]["four_fifths"] = four_fifths(found.ci_low, found.ci_high, bool(everyone))
                if (pair := FAIRNESS[name].pair(self.pair)) and name != THEIL:
                    tables.fairness[-1]["against"] = self.attribute.groups[pair[1]]
            if skip:
                tables.skipped.append(skip.row(name, attribute=self.where["attribute"]))
        tables.fairness += self._versus_privileged(names)
        tables.groups += self._group_rows()
        if self.withheld:
            tables.groups.append(self.where | {"group": WITHHELD, "n": self.withheld, "small": True})
        if self.rates:
            tables.buckets.append({"attribute": self.where["attribute"]} | self._by_bucket(self.population.buckets))

    def _versus_privileged(self, names: list[str]) -> list[Row]:
        """Each listed group against the reference, as if there were no others. Of just two, the gaps are that."""
        reference, groups, found = self.attribute.privileged, self.attribute.groups, list[Row]()
        if reference is None or self.pair or "slice" in self.where:
            return found
        unsigned = self.population.favorable is None
        names = [name for name in names if not (unsigned and FAIRNESS[name].favorable != "no") and name != THEIL]
        names = [name for name in names if FAIRNESS[name].form != "lowest" and self.lacking(name) is None]
        for code, group in enumerate(groups):
            both, pair = np.isin(np.arange(len(groups)), (code, reference)), (0, 1) if code < reference else (1, 0)
            for name in names if code != reference else ():
                metric = FAIRNESS[name]
                rates = [self.rates[rate] for rate in metric.rates]
                row = {"metric": f"{VERSUS}/{group}/{name}", "path": [VERSUS, group, name]}
                row |= {"group": group, "against": groups[reference]}
                row |= gap(metric.form, rates, [both] * len(rates), metric.pair(pair))._asdict()
                found.append(self.where | row)
        return found

    def _by_bucket(self, buckets: Buckets) -> Row:
        groups, count, weights, width = self.attribute.codes, len(self.sizes), self.weights, len(counts.CELLS)
        sums: dict[str, np.ndarray] = {}
        if self.counts is not None:
            cells = buckets.sums(groups * width + self.cells, count * width, weights).reshape(-1, count, width)
            sums = dict(zip(counts.CELLS, np.moveaxis(cells, -1, 0)))
        sizes = np.sum(list(sums.values()), axis=0) if sums else buckets.sums(groups, count, weights)
        for name, values in self.values.items():
            sums[name] = buckets.sums(groups, count, values if weights is None else weights * values)
        means = buckets.means([self.where["attribute"], *self.attribute.groups], sizes, sums)
        return replace(means, sets_gaps=self.sets_gaps, pair=self.pair).stored()

    def lacking(self, name: str) -> Skip | None:
        metric, population = FAIRNESS[name], self.population
        if (name in REGRESSION) != (population.outcomes.classes is None):
            return Skip(Need.CLASSES, "It is for another kind of task.", "Leave it out of `metrics`, or set `task`.")
        signed = metric.favorable == "for its sign" and self.pair is not None
        if population.favorable is None and (metric.favorable == "always" or signed):
            return NO_FAVORABLE_LABEL
        if not self.attribute.groups:
            return too_few_groups(population.min_group_size)
        if all(rate in self.rates for rate in metric.rates):
            return None
        if population.positive is None and "accuracy" in self.rates:
            return NO_FAVORABLE_LABEL
        if name in WITH_SCORES:
            return Skip(Need.MODEL, "It needs labels and scores.", "Give `targets`, and a model or probabilities.")
        return NO_LABELS

    def _gap(self, name: str) -> Gap:
        metric = FAIRNESS[name]
        if name != THEIL:
            rates, chosen = [self.rates[rate] for rate in metric.rates], [self.sets_gaps[rate] for rate in metric.rates]
            found = gap(metric.form, rates, chosen, metric.pair(self.pair))
            bounded = name in CLASSIFICATION and metric.form == "difference"
            return found._replace(ci_high=min(found.ci_high, 1)) if bounded else found
        assert self.counts is not None
        value = counts.theil_index(self.counts.weights.sum(0))
        if self.population.clusters is None:
            draws = self.counts.redrawn(self.generator).sum(1)
        else:
            everybody = self._rows(np.zeros_like(self.attribute.codes))
            draws = everybody.means_by(self.cells, len(counts.CELLS), np.ones(len(self.cells)))[1][:, 0].clip(min=0)
        return (
            Gap(float(value), *map(float, interval(value, counts.theil_index(draws)))) if np.isfinite(value) else Gap()
        )

    def _why_undefined(self, name: str) -> Skip:
        if self.large.sum() < 2 and name != THEIL:
            return too_few_groups(self.population.min_group_size)
        lacking = np.any([np.isnan(self.rates[rate].value) for rate in FAIRNESS[name].rates], axis=0)
        groups = listing(group for group, lacks in zip(self.attribute.groups, lacking) if lacks)
        reason = f"The rate has no denominator in {groups}." if groups else "Its denominator is zero."
        return Skip(Need.DEFINED, reason, "Evaluate more rows, so that each group has both outcomes.")

    def _group_rows(self) -> list[Row]:
        columns: Row = {"group": self.attribute.groups, "n": self.sizes, "small": ~self.large}
        if not self.large.all():
            apart = {name: chosen & ~self.large for name, chosen in self.sets_gaps.items()}
            columns["apart_in"] = [[name for name in apart if apart[name][group]] for group in range(len(self.sizes))]
        reference = self.attribute.privileged
        for name, estimate in self.rates.items():
            if name != "average_odds":
                columns |= _with_interval(name, estimate.value, *estimate.interval())
                if reference is not None:
                    gaps = estimate.map(lambda values: values - values[..., [reference]])
                    columns |= _with_interval(f"{name}_gap", gaps.value, *gaps.interval())
        for name, parts in self.recalls.items():
            columns |= _with_interval(name, *parts)
            if reference is not None:
                columns |= _with_interval(f"{name}_gap", *performance.recall_gaps(reference, *parts))
        return [self.where | dict(zip(columns, cells)) for cells in zip(*columns.values())]


def _with_interval(name: str, *parts: np.ndarray) -> dict[str, np.ndarray]:
    return dict(zip((name, f"{name}_ci_low", f"{name}_ci_high"), parts))


def groupings(attributes: list[Attribute], slice_by: str | None) -> list[np.ndarray]:
    """Each row's group in every table that `audit` makes."""
    slicers = [attribute for attribute in attributes if attribute.name == slice_by]
    sliced = [a.codes * len(by.groups) + by.codes for by in slicers for a in attributes if a is not by]
    return [attribute.codes for attribute in attributes] + sliced


def audit(
    attributes: list[Attribute],
    population: Population,
    usable: np.ndarray,
    slice_by: str | None,
    wanted: Collection[str],
) -> Tables:
    """Every attribute on the usable rows, then the others again within each listed group of `slice_by`."""
    tables = Tables()
    for attribute in attributes:
        Audit(attribute, population, usable, {"attribute": attribute.name}).write(tables, wanted)
    for slicer in (attribute for attribute in attributes if attribute.name == slice_by):
        for code, group in enumerate(group_names(slicer)):
            rows = np.flatnonzero(slicer.codes == code)
            if usable[rows].sum() < FEWEST_ROWS:
                continue
            within = population.at(rows)
            for attribute in (attribute for attribute in attributes if attribute is not slicer):
                where = {"attribute": f"{attribute.name} | {slicer.name}={group}", "of": attribute.name, "slice": group}
                Audit(attribute.at(rows), within, usable[rows], where).write(tables, wanted)
    return tables
