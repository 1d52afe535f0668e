"""Do the fairness intervals cover, and do equal groups raise no more false alarms than stated?

python -m benchmarks.calibration [TRIALS]
"""

import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd

import mlflow_xai

METRICS = ["equal_opportunity_difference", "average_odds_difference", "equalized_odds_difference"]
METRICS += ["false_positive_rate_difference", "statistical_parity_difference", "disparate_impact"]


@dataclass(frozen=True)
class World:
    """Groups of so many clusters of so many rows. Errors depend on the label and the cluster, and not on the group."""

    clusters: tuple[int, ...]
    base_rates: tuple[float, ...]
    rows: tuple[int, ...] = (1, 1, 1)
    weighted: bool = False
    signed: bool = False
    true_positive_rates: tuple[float, ...] = (0.75, 0.75, 0.75)

    def draw(self, generator):
        cluster_groups = np.repeat(np.arange(len(self.clusters)), self.clusters)
        clusters = np.repeat(np.arange(len(cluster_groups)), np.array(self.rows)[cluster_groups])
        groups = cluster_groups[clusters]
        truth = generator.random(len(groups)) < np.array(self.base_rates)[groups]
        # Most rows of a cluster share one draw of luck.
        own, common = generator.random(len(groups)), generator.random(len(cluster_groups))[clusters]
        luck = np.where(generator.random(len(groups)) < 0.8, common, own)
        return mlflow_xai.dataset(
            targets=truth,
            predictions=luck < np.where(truth, np.array(self.true_positive_rates)[groups], 0.2),
            sensitive={"g": groups},
            clusters=clusters if max(self.rows) > 1 else None,
            weights=generator.lognormal(0, 0.3 + 0.5 * groups) if self.weighted else None,
        )

    def truths(self):
        base, hits = np.array(self.base_rates), np.array(self.true_positive_rates[: len(self.clusters)])
        selected = base * hits + (1 - base) * 0.2
        gap = (lambda rates: rates[1] - rates[0]) if self.signed else np.ptp
        ratio = selected[1] / selected[0] if self.signed else selected.min() / selected.max()
        return dict(zip(METRICS, [gap(hits), gap(hits) / 2, np.ptp(hits), 0, gap(selected), ratio]))


WORLDS = {
    "two equal groups": World((200, 200), (0.5, 0.5)),
    "unequal base rates": World((500, 100), (0.7, 0.15), signed=True),
    "three groups": World((300, 100, 60), (0.6, 0.3, 0.3)),
    "unequal weights": World((300, 150), (0.6, 0.3), weighted=True),
    "clustered rows": World((40, 25), (0.6, 0.3), rows=(8, 8)),
    "clusters of unequal size": World((100, 20), (0.5, 0.5), rows=(2, 15), signed=True),
    "a real gap": World((300, 300), (0.5, 0.5), true_positive_rates=(0.8, 0.6)),
}


def simulate(world, trials):
    """For each metric: how often its interval holds the truth, and how often p < 0.05."""
    generator, truths, rows = np.random.default_rng(0), world.truths(), []
    options = {"favorable_label": 1, "metrics": METRICS, "privileged": {"g": 0} if world.signed else {}}
    for trial in range(trials):
        found = mlflow_xai.evaluate(None, world.draw(generator), seed=trial, progress=False, **options).record
        for row in found["fairness"]:
            truth = truths[row["metric"]]
            covered = row["ci_low"] - 1e-12 <= truth <= row["ci_high"] + 1e-12
            rows.append((row["metric"], covered, row["p_value"] < 0.05, truth == (row["metric"] == "disparate_impact")))
    return pd.DataFrame(rows, columns=["metric", "covered", "alarm", "equal"]).groupby("metric").mean()


if __name__ == "__main__":
    print("| Case | Coverage | False alarms |\n| --- | --- | --- |")
    for name, world in WORLDS.items():
        found = simulate(world, int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
        spans = [f"{c.min():.1%} to {c.max():.1%}" for c in (found["covered"], found["alarm"][found["equal"] == 1])]
        print(f"| {name} | {spans[0]} | {spans[1]} |", flush=True)
