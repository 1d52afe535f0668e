"""How often does an audit find a fairness problem in a fair model, and how often in an unfair one?

python -m benchmarks.findings [TRIALS]
"""

import sys
from dataclasses import dataclass, field

import numpy as np
from scipy import special

import mlflow_xai


@dataclass(frozen=True)
class World:
    """Labels and scores are drawn alike for all groups, unless the last one is shifted."""

    sizes: tuple[int, ...] = (300, 100)
    options: dict = field(default_factory=lambda: {"favorable_label": 1})
    base: float = 0
    cluster: int = 1
    weighted: bool = False
    shift: float = 0

    def audit(self, generator):
        groups = np.repeat(np.arange(len(self.sizes)), self.sizes)
        units = np.arange(len(groups)) // self.cluster
        signal, luck, noise = generator.normal(size=(3, len(groups)))[:, units]
        truth, scores = signal + self.base + 0.7 * luck, signal + self.base + 0.5 * noise
        scores += self.shift * (groups == groups[-1])
        regression = self.options.get("task") == "regression"
        second = {"h": generator.integers(3, size=len(groups))} if "slice_by" in self.options else {}
        data = mlflow_xai.dataset(
            targets=truth if regression else truth > 0,
            predictions=scores if regression else special.expit(2 * scores),
            sensitive={"g": groups} | second,
            clusters=units if self.cluster > 1 else None,
            weights=generator.lognormal(0, 0.7, len(groups)) if self.weighted else None,
        )
        return mlflow_xai.evaluate(None, data, progress=False, **self.options)


FAIR = {
    "two groups of 300 and 100": World(),
    "two groups of 40": World((40, 40)),
    "no `favorable_label`": World((60, 60), {}),
    "a rare good outcome": World((400, 200), base=-1.8),
    "six groups, three of them small": World((300, 100, 50, 20, 8, 5)),
    "a crossing and slices": World(options={"favorable_label": 1, "intersect": ["g", "h"], "slice_by": "h"}),
    "unequal weights": World(weighted=True),
    "30 clusters": World((200, 100), cluster=10),
    "regression": World((200, 60, 30, 10), {"task": "regression"}),
}
UNFAIR = {
    "selects 50% of 300 and 30% of 100": World(shift=-0.6),
    "turns down all of a group of 29": World((300, 100, 29), shift=-9),
    "underrates 100 rows by half its RMSE": World(options={"task": "regression"}, shift=-0.43),
}


def flagged(world, trials):
    """The share of audits that have any fairness problem."""
    generator = np.random.default_rng(0)
    audits = (world.audit(generator).findings for _ in range(trials))
    return np.mean([((found["topic"] == "fairness") & (found["level"] == "problem")).any() for found in audits])


if __name__ == "__main__":
    print("| The model | Case | Audits with a problem |\n| --- | --- | --- |")
    for kind, worlds in (("fair", FAIR), ("unfair", UNFAIR)):
        for name, world in worlds.items():
            print(f"| {kind} | {name} | {flagged(world, int(sys.argv[1]) if sys.argv[1:] else 200):.1%} |", flush=True)
