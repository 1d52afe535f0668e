"""Pictures. A feature is a pixel with all of its channels."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from mlflow_xai.core.errors import Need
from mlflow_xai.core.picture import Picture
from mlflow_xai.inputs.kind import Drawing, Input

_LONGEST_SIDE = 224


class Image(Input):
    kind = "image"
    offers = frozenset({Need.MASKS, Need.SPATIAL, Need.GRID, Need.IMAGE})
    explainers: ClassVar[tuple[str, ...]] = ("saliency", "gradcam")
    controls: ClassVar[tuple[str, ...]] = ("edges", "centre")
    longest_without_patches = 64

    def fits(self) -> bool:
        return len(self.given) == 3

    def constant(self, number: float | None) -> Tensor | None:
        return super().constant(number or 0)

    def picture(self, drawing: Drawing) -> Picture:
        scaled = ((drawing.values - drawing.low) / (drawing.high - drawing.low)).nan_to_num(0.5, 1, 0)
        pixels = (self._small(scaled[: 3 if len(scaled) in (3, 4) else 1]) * 255).round().byte().numpy()
        maps = {label: self._small(found.sum(0, True).float())[0].numpy() for label, found in drawing.maps.items()}
        mask = drawing.mask
        mask = None if mask is None else self._small(torch.from_numpy(mask)[None].float())[0].numpy() >= 0.5
        return Picture("pixels", pixels, maps, mask, [])

    def _small(self, planes: Tensor) -> Tensor:
        """(channels, height, width), small enough to keep."""
        shrink = _LONGEST_SIDE / max(planes.shape[1:])
        height, width = (max(1, round(side * shrink)) for side in planes.shape[1:])
        return planes if shrink >= 1 else functional.adaptive_avg_pool2d(planes, (height, width))
