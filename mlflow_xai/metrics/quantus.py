"""The one bridge to Quantus: `quantus.<ClassName>`, with the constructor's arguments as its parameters."""

import inspect
import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from mlflow_xai.core.errors import InputError, Need, first_line, unknown
from mlflow_xai.core.isolation import seed_globals
from mlflow_xai.core.ranking import pearson
from mlflow_xai.explainers.request import Request
from mlflow_xai.metrics.registry import Metric
from mlflow_xai.passes.batch import Batch, Explanation

PREFIX = "quantus."
_RANDOMISATION = "model_parameter_randomisation"
REPLACED = {
    "PixelFlipping": ("pixel_flipping", "its curve lacks the intact input, and its area fails on NumPy 2.4"),
    "RegionPerturbation": ("pixel_flipping", "it gives a curve, and no score"),
    "Selectivity": ("pixel_flipping", "it gives a curve, and no score"),
    "ROAD": ("road", "it scores the first batch only, and fails on RGB"),
    "Infidelity": ("infidelity", "its removals pile up, where the paper's perturbations are independent"),
    "PointingGame": ("pointing_game", "a flat map or an empty mask wins it"),
    "RelevanceRankAccuracy": ("relevance_rank_accuracy", "it breaks ties by position"),
    "RelevanceMassAccuracy": ("relevance_mass_accuracy", "it leaves the range from 0 to 1 on signed maps"),
    "MPRT": (_RANDOMISATION, "it averages the intact model in, and misses attention weights and exported models"),
    "SmoothMPRT": (_RANDOMISATION, "it randomises as MPRT does, missing attention weights and exported models"),
    "EfficientMPRT": (_RANDOMISATION, "it randomises as MPRT does, missing attention weights and exported models"),
    "RandomLogit": ("random_logit", "it takes the SSIM of flattened maps, and assumes 1000 classes"),
    "Completeness": ("completeness", "it compares floats for equality"),
    "InputInvariance": ("input_invariance", "it leaves one pixel unshifted, and fails plain gradients"),
}
REFUSED = {
    "Sufficiency": "it compares the samples of a batch, so a score would depend on the batch",
    "Consistency": "it compares the samples of a batch, so a score would depend on the batch",
    "Focus": "it needs mosaics of four images in place of the data",
    "RelativeRepresentationStability": "it reads whichever layers are modules, so a model would score otherwise as pt2",
}
_NEEDS = {
    "faithfulness": {Need.MODEL},
    "axiomatic": {Need.MODEL},
    "robustness": {Need.MODEL, Need.EXPLAINER},
    "localisation": {Need.MASKS},
    "complexity": set(),
}
_FIXED = {"return_aggregate": False, "disable_warnings": True, "display_progressbar": False}


def classes() -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore"):
            import quantus
    except ImportError as error:
        raise InputError(
            f"Quantus cannot be imported ({first_line(error)}). Install the extra, mlflow-xai[quantus], and the system "
            "libraries that OpenCV needs (on Debian, libgl1 and libglib2.0-0)."
        ) from None
    return {kind.__name__: kind for category in quantus.AVAILABLE_METRICS.values() for kind in category.values()}


def bridged(name: str, given: Mapping[str, Any]) -> Metric:
    short, known = name.removeprefix(PREFIX), classes()
    if short not in known:
        raise unknown("metric", name, [PREFIX + other for other in known])
    if short in REPLACED:
        raise InputError(f"{name} is not offered: {REPLACED[short][1]}. Use {REPLACED[short][0]}.")
    if short in REFUSED:
        raise InputError(f"{name} is not offered: {REFUSED[short]}. Leave it out.")
    kind = known[short]
    arguments = inspect.signature(kind).parameters
    for parameter in given.keys() - arguments.keys():
        raise unknown(f"parameter of {name}", parameter, [known for known in arguments if known != "kwargs"])
    if given.get("weighted"):
        raise InputError(
            f"{name} with weighted=True divides by the size of the batch, and not the image. Leave it out."
        )
    category = kind.evaluation_category.name.lower()
    softmax = bool(inspect.signature(kind.__call__).parameters["softmax"].default)
    needs = _NEEDS[category] | ({Need.CLASSES} if softmax and category != "robustness" else set())
    needs |= {Need.IMAGE} if len(kind.data_applicability) == 1 else set()
    needs |= {Need.NO_CODES} if Need.MODEL in needs else set()
    repeats = given.get("nr_samples", getattr(arguments.get("nr_samples"), "default", 100 * (Need.MODEL in needs)))
    return Metric(
        name,
        _Bridge(short, category, softmax),
        category,
        kind.score_direction.name.lower(),
        f"Quantus's {kind.name}.",
        frozenset(needs),
        paper="Hedström et al. 2023",
        calls=partial(_constant, repeats),
        parameters=dict(given),
    )


def _constant(value: float, **_: Any) -> float:
    return value


class _Scores(nn.Module):
    """The model without its layers, so that Quantus adds no softmax and takes none away."""

    def __init__(self, request: Request, softmax: bool) -> None:
        super().__init__()
        self.request, self.softmax, self.training = request, softmax, False

    def forward(self, inputs: Tensor) -> Tensor:
        model = self.request.model
        scores = self.request.scores(inputs.to(self.request.inputs).reshape(-1, *self.request.inputs.shape[1:]))
        return model.probabilities(scores) if self.softmax and model.width > 1 else scores


@dataclass(frozen=True)
class _Bridge:
    """Runs one row at a time, since Quantus draws from the global generator and normalises by the whole batch."""

    name: str
    category: str
    softmax: bool

    def __call__(self, batch: Batch, explanation: Explanation, **given: Any) -> Tensor:
        seeds, scores = batch.request.stream(self.name).seeds()[0], np.full(len(batch.target), np.nan)
        maps, masks = explanation.packed, batch.masks if self.category == "localisation" else None
        if masks is not None:
            channels = batch.features.channels(maps)
            grid = (masks.shape[1],) if batch.features.flat else batch.features.grid
            maps = (channels if channels.shape[1] == 1 else explanation.pooled()).reshape(len(maps), 1, *grid)
        usable = ~explanation.blank & (maps.flatten(1) != maps.flatten(1)[:, :1]).any(1)
        usable &= True if masks is None else masks.any(1)
        with _with_corrections():
            for row in usable.nonzero()[:, 0].tolist():
                seed_globals(int(seeds[row]))
                request, mask = batch.request.part(slice(row, row + 1)), None if masks is None else masks[row : row + 1]
                try:
                    scores[row] = self._score(request, explanation, _array(maps[row : row + 1]), mask, given)
                except (AssertionError, ValueError) as error:
                    cause = " ".join(str(error).split())
                    raise InputError(f"{PREFIX}{self.name} refuses this data or its parameters: {cause}") from error
        return torch.from_numpy(scores)

    def _score(
        self, request: Request, explanation: Explanation, maps: np.ndarray, mask: Any, given: dict[str, Any]
    ) -> float:
        measure = classes()[self.name](**given | _FIXED)
        inputs = _array(request.inputs) if mask is None else np.zeros_like(maps)

        def explain(inputs: np.ndarray, **_: Any) -> np.ndarray:
            state = np.random.get_state()  # a stochastic explainer seeds the generator that Quantus is drawing from
            changed = torch.tensor(inputs).to(request.inputs).reshape(request.inputs.shape)
            found = explanation.batch.attribute(explanation.explainer, replace(request, inputs=changed))
            np.random.set_state(state)
            return _array(found)

        if self.name == "Monotonicity":
            measure.perturb_func = partial(_put_back, inputs.reshape(1, -1), **measure.perturb_func.keywords)
        if self.name == "IROF":
            remove = measure.perturb_func  # its masks have one channel, which it refuses for RGB
            measure.perturb_func = lambda arr, mask: remove(arr=arr, mask=np.broadcast_to(mask, arr.shape))
        if self.name == "SensitivityN":
            measure.custom_postprocess = partial(_within_the_sample, measure)
        (score,) = measure(
            model=_Scores(request, self.softmax) if request.model else None,
            x_batch=inputs,
            y_batch=request.target.cpu().numpy(),
            a_batch=maps,
            s_batch=None if mask is None else mask.cpu().numpy().reshape(maps.shape),
            channel_first=True,
            explain_func=explain,
            softmax=False,
            device="cpu",
        )
        return float(score)


def _array(values: Tensor) -> np.ndarray:
    """Quantus takes a table as (rows, 1, columns)."""
    return (values[:, None] if values.ndim == 2 else values).cpu().numpy().copy()


@contextmanager
def _with_corrections() -> Iterator[None]:
    """Quantus refuses maps that are all negative, and its area needs a function that NumPy 2.4 has dropped."""
    with (
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
        redirect_stdout(io.StringIO()),
        mock.patch("quantus.helpers.asserts.assert_attributions", lambda **_: None),
        mock.patch("quantus.helpers.utils.calculate_auc", lambda values, dx=1, **_: np.trapezoid(values, dx=dx)),
    ):
        yield


def _put_back(original: np.ndarray, arr: np.ndarray, indices: np.ndarray, **_: Any) -> np.ndarray:
    """Monotonicity adds features to the baseline (Arya et al., 2019). Quantus adds the baseline, so all maps pass."""
    restored = arr.copy()
    restored[0, indices[0]] = original[0, indices[0]]
    return restored


def _within_the_sample(measure: Any, **_: Any) -> None:
    """Quantus correlates across the samples of its first batch. This correlates across one sample's removals."""
    (found,) = measure.evaluation_scores
    steps = max(2, int(measure.n_max_percentage * found["att_sums"].shape[1]))
    sides = found["att_sums"].cumsum(1), found["pred_deltas"]
    measure.evaluation_scores = pearson(*(torch.from_numpy(side[:, :steps]) for side in sides)).tolist()
