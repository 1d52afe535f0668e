"""How often the findings catch a model that cheats, and how often they accuse an honest one.

python -m benchmarks.shortcuts path/to/pets [first seed] [seeds for small networks] [seeds for ResNet-18]

The thresholds were fixed on the seeds below 100, and the manual reports those from 100.
"""

import sys
from collections import defaultdict
from unittest import mock

import mlflow_xai
from benchmarks import planted
from benchmarks.timing import header, row
from mlflow_xai.predictors.model import PassCounter

CHEATS = 0.5
"""A model cheats if its mark turns this share of the other class's decisions."""


def first_level(model, data, topics, **options):
    results = mlflow_xai.evaluate(model, data, progress=False, heatmaps=0, **options)
    return results.findings.query("topic in @topics")["level"].iloc[0]


def main(folder, first=100, small=5, pretrained=2):
    found, passes, ignored = defaultdict(list), [], 0
    for is_pretrained, seeds in ((0, small), (1, pretrained)):
        for kind in planted.MARKS + planted.HONEST + planted.NEITHER * (not is_pretrained):
            for seed in range(first, first + seeds * (not is_pretrained or "digits" not in kind)):
                case = planted.make(kind, is_pretrained, seed, folder)
                if kind in planted.MARKS and case.reliance < CHEATS:
                    ignored += 1
                    continue
                with mock.patch.object(PassCounter, "count", autospec=True) as count:
                    levels = [first_level(case.model, case.images, ["shortcut"], metrics="shortcut")]
                passes += [sum(call.args[1] for call in count.call_args_list)] * is_pretrained
                options = {"metrics": ["shortcut", "pointing_game"], "explainers": "saliency", "max_samples": 1}
                data = mlflow_xai.dataset(case.images, masks=case.masks)
                levels.append(first_level(case.model, data, ["shortcut", "object"], **options))
                found[kind, is_pretrained].append(levels)
                print(kind, is_pretrained, seed, f"{case.reliance:.2f}", *levels, file=sys.stderr)
    header("Models with a problem", "Case", "Small CNN", "With masks", "ResNet-18", "With masks")
    for name, kinds in [
        *((kind, [kind]) for kind in planted.MARKS + planted.HONEST + planted.NEITHER),
        ("All cheats", planted.MARKS),
        ("All honest", planted.HONEST),
    ]:
        cells = [[each[masks] for kind in kinds for each in found[kind, size]] for size in (0, 1) for masks in (0, 1)]
        row(name, *(f"{cell.count('problem')} of {len(cell)}" if cell else "" for cell in cells))
    print(f"\n{ignored} marked models hardly used their mark. The search took {max(passes, default=0)} passes at most.")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
