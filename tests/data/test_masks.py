import numpy as np
import pytest
from PIL import Image

from mlflow_xai.data.masks import Masks

SHAPE = np.zeros((8, 8), bool)
SHAPE[2:4, 3:7] = True
DRAWN, FULL = SHAPE * np.uint8(255), np.full((8, 8), 255, np.uint8)
MARGIN = np.pad(FULL[1:-1, 1:-1], 1)
PHOTO = np.arange(64, dtype=np.uint8).reshape(8, 8)


def read(item, wanted=None):
    masks, rows = Masks([item], 1), np.arange(1)
    masks.check_values(rows, wanted)
    return masks.read(rows, SHAPE.shape, wanted, None)[0]


@pytest.mark.parametrize(
    "channels",
    [
        [FULL, FULL, FULL, DRAWN],
        [0 * FULL, 0 * FULL, 0 * FULL, DRAWN],
        [PHOTO, PHOTO, PHOTO, DRAWN],
        [FULL, 0 * FULL, 0 * FULL, DRAWN // 3],
        [FULL, np.where(SHAPE, 255, PHOTO)],
        [DRAWN, DRAWN, DRAWN, FULL],
        [DRAWN, DRAWN, DRAWN, MARGIN],
    ],
    ids=["white", "black", "cut-out", "overlay", "soft edge", "opaque", "transparent margin"],
)
def test_a_mask_is_read_from_the_alpha_channel_where_its_shape_is_there(channels):
    Image.fromarray(np.dstack(channels)).save("mask.png")
    np.testing.assert_array_equal(read("mask.png"), SHAPE)


def test_a_transparent_palette_entry_is_background_and_mask_values_name_colours():
    image = Image.fromarray(np.uint8(~SHAPE))
    image.putpalette([255, 0, 0, 0, 0, 0])
    image.save("palette.png", transparency=1)
    np.testing.assert_array_equal(read("palette.png"), SHAPE)
    Image.fromarray(np.dstack([SHAPE + np.uint8(1), MARGIN])).save("classes.png")
    np.testing.assert_array_equal(read("classes.png", [2]), SHAPE)


def test_a_wholly_transparent_file_is_an_empty_mask():
    Image.new("RGBA", (8, 8), (255, 255, 255, 0)).save("mask.png")
    assert not read("mask.png").any()


@pytest.mark.parametrize("channels", [[FULL, FULL, FULL, DRAWN], [DRAWN, DRAWN, DRAWN, FULL]])
def test_an_array_with_an_alpha_channel_is_not_all_object(channels):
    np.testing.assert_array_equal(read(np.dstack(channels)), SHAPE)
