"""Scans and clips, of (channels, depth, height, width). A feature is a voxel with all of its channels."""

from torch import Tensor

from mlflow_xai.core.errors import Need
from mlflow_xai.inputs.image import Image


class Volume(Image):
    kind = "volume"
    offers = frozenset({Need.MASKS, Need.SPATIAL})
    controls = ()
    longest_without_patches = 16

    def fits(self) -> bool:
        return len(self.given) == 4

    def _small(self, planes: Tensor) -> Tensor:
        """A volume is drawn as its mean over the depth."""
        return super()._small(planes.mean(1))
