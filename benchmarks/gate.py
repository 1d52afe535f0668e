"""How often does the release gate fail a model that is as good as the old one, and how often one that is worse?

python -m benchmarks.gate [TRIALS]
"""

import sys
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

import mlflow_xai
from mlflow_xai.comparison import Comparison
from mlflow_xai.gate import regressions


@dataclass(frozen=True)
class World:
    """Two models see the same signal, each through noise of its own. Unless harmed, neither is the better one."""

    sizes: tuple[int, ...] = (1000, 500)
    noise: float = 0.5
    lead: float = 0.5
    """How far the first group's signal lies above the others'."""
    cluster: int = 1
    weighted: bool = False
    sliced: bool = False
    regression: bool = False
    explained: bool = False
    paired: bool = True
    turned_down: float = 0
    """The share of the last group whom the new model turns down, whatever it sees."""

    def runs(self, generator):
        groups = np.repeat(np.arange(len(self.sizes)), self.sizes)
        units = np.arange(len(groups)) // self.cluster

        def normal():
            return generator.normal(size=len(groups))[units]

        signal = normal() + self.lead * (groups == 0)
        truth = signal + 0.7 * normal()
        sensitive = {"g": groups} | ({"age": generator.integers(3, size=len(groups))} if self.sliced else {})
        parts = {"clusters": units if self.cluster > 1 else None}
        parts["weights"] = generator.lognormal(0, 0.7, len(groups)) if self.weighted else None
        options = {"task": "regression"} if self.regression else {"favorable_label": 1, "privileged": {"g": 0}}
        options |= {"slice_by": "age" if self.sliced else None, "heatmaps": 0, "progress": False}
        for new in (False, True):
            scores = signal + self.noise * normal()
            scores[new & (groups == groups[-1]) & (generator.random(len(groups)) < self.turned_down)] = -1
            data = mlflow_xai.dataset(
                targets=truth if self.regression else truth > 0,
                predictions=scores if self.regression else special.expit(scores),
                sensitive=sensitive | ({"other": units % 2} if new and not self.paired else {}),
                attributions={"a": generator.normal(size=(len(groups), 6))} if self.explained else None,
                **parts,
            )
            yield str(new), str(new), mlflow_xai.evaluate(None, data, **options)


EQUAL = {
    "two groups with a gap": World(),
    "two groups without one": World(lead=0),
    "nearly the same model": World(noise=0.03),
    "80 rows": World((40, 40)),
    "six groups, three of them small": World((600, 200, 50, 20, 8, 3)),
    "slices": World(sliced=True),
    "unequal weights": World(weighted=True),
    "30 clusters": World((200, 100), cluster=10),
    "regression": World(regression=True),
    "explanations": World(explained=True),
    "other group columns, so unpaired": World(paired=False),
}
_HARMED = World(noise=0.1, turned_down=0.1)
WORSE = {
    "turns down 10% of a group of 500": _HARMED,
    "the same, unpaired": replace(_HARMED, paired=False),
    "turns down all of a group of 29": World((1000, 500, 29), noise=0.1, lead=0, turned_down=1),
}


def failed(world, trials):
    """The share of trials in which the gate fails."""
    generator = np.random.default_rng(0)
    return np.mean([bool(regressions(Comparison(list(world.runs(generator))), ["*"])) for _ in range(trials)])


if __name__ == "__main__":
    print("| The new model | Case | The gate fails |\n| --- | --- | --- |")
    for kind, worlds in (("as good", EQUAL), ("worse", WORSE)):
        for name, world in worlds.items():
            print(f"| {kind} | {name} | {failed(world, int(sys.argv[1]) if sys.argv[1:] else 200):.1%} |", flush=True)
