"""How many rows each explainer and metric gets when `max_samples` is not set.

The counts follow from the model's arithmetic, and never from the clock, so that a run repeats and two runs pair.
"""

import math

import numpy as np
from torch import nn

from mlflow_xai.core.errors import Need
from mlflow_xai.engine.plan import Plan
from mlflow_xai.predictors.model import Model
from mlflow_xai.predictors.pytorch.calls import Call, Recorder

MOST_ROWS = 256
_OPERATIONS_PER_BYTE = 10
"""Small layers spend their time moving values, and not multiplying them."""
_FOR_ONE_PASS, _FOR_ONE_EXPLANATION = 3.2e10, 4e11
"""The operations that all of a task's rows may take for one forward pass each, or for one more explanation each."""
_HUGE, _MANY_PASSES = 8e9, 100
"""The operations of one pass, and the passes of one explanation, above which the fewest rows are halved."""
_OUT_OF_SIGHT = 1e6
"""What a row is taken to cost in a model whose arithmetic cannot be seen, such as a pipeline."""
_WITH_WEIGHTS = (
    "conv",
    "linear",
    "lstm",
    "gru",
    "rnn_",
    "multi_head_attention",
    "_transformer_encoder",
    "_native_multi",
)


def row_counts(plan: Plan, model: Model) -> tuple[int, dict[tuple[str, str], int]]:
    """The rows that are explained, and the tasks that get only the first few of those.

    Metrics that run the explainer again are most of the cost, yet vary little between rows.
    """
    each = operations(model)
    rows, counts = _power_of_two(_FOR_ONE_PASS / each, 16 if each > _HUGE else 32, MOST_ROWS), {}
    for label, name in plan.tasks:
        if Need.EXPLAINER in plan.metrics[name].needs:
            cost = plan.costs[label]
            fewest = 2 if each > _HUGE or cost > _MANY_PASSES else 4
            counts[label, name] = _power_of_two(_FOR_ONE_EXPLANATION / each / max(20, cost), fewest, rows)
    return rows, {task: count for task, count in counts.items() if count < rows}


def _power_of_two(most: float, low: int, high: int) -> int:
    return min(high, max(low, 2 ** math.floor(math.log2(max(1, most)))))


def operations(model: Model) -> float:
    """Roughly how many a forward pass takes, for a row of the usual length."""
    reader = model.reader
    row = 0 if reader.lengths is None else np.argsort(reader.lengths, kind="stable")[reader.size // 2]
    features, inputs, *_ = reader.load(np.array([row]))
    if model.lacks(Need.WEIGHTS):
        return _OUT_OF_SIGHT
    with Recorder() as recorder:
        model.scores(inputs, features)
    convention = getattr(model.forward, "convention", None)
    products = sum(map(_products, recorder.calls)) / (convention.fewest_rows if convention else 1)
    return 2 * products + _OPERATIONS_PER_BYTE * model.counter.bytes_per_value * inputs.numel()


def _products(call: Call) -> float:
    if not call.results or not call.results[0].numel():
        return 0
    result = call.results[0]
    if call.name in ("matmul", "mm", "bmm", "addmm", "__matmul__"):
        return result.numel() * call.operands[-2].shape[-1]
    if call.name.startswith(_WITH_WEIGHTS):
        weights = sum(part.numel() for part in call.operands[1:] if isinstance(part, nn.Parameter))
        return weights * result.numel() / result.shape[1 if call.name.startswith("conv") else -1]
    return 0
