import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from fused_peft.recipes import pixels
from fused_peft.recipes.images import read_image

RAMP = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", Image.fromarray(RAMP)),
        ("palette.gif", Image.fromarray(RAMP).convert("P")),
        ("opaque.png", Image.fromarray(RAMP).convert("RGBA")),
        ("cmyk.tif", Image.fromarray(RAMP).convert("CMYK")),
        *((f"16 bits.{suffix}", Image.fromarray(RAMP.astype(np.uint16) * 257)) for suffix in ("png", "tif", "pgm")),
    ],
)
def test_every_image_mode_decodes_to_the_same_pixels(tmp_path, name, image):
    image.save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), np.dstack([RAMP] * 3))


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # rotated by 90 degrees
    Image.fromarray(np.rot90(RAMP)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(np.asarray(read_image(tmp_path / "turned.png"))[..., 0], RAMP)


@pytest.mark.parametrize("value", [0, 255])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_background_becomes_gray(tmp_path, value, mode):
    drawing = Image.new("RGBA", (2, 1), (value, value, value, 0))
    drawing.putpixel((0, 0), (value, value, value, 255))
    drawing.convert(mode).save(tmp_path / "drawing.png")
    assert np.asarray(read_image(tmp_path / "drawing.png"))[0, :, 0].tolist() == [value, 128]


@pytest.mark.parametrize("pixels", [RAMP.astype(np.uint16) * 16, RAMP / np.float32(255), -RAMP.astype(np.int32)])
def test_an_image_of_unknown_range_is_refused(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "scan.tif")
    with pytest.raises(ValueError, match=r"scan\.tif.*white level is unknown"):
        read_image(tmp_path / "scan.tif")


def save_16_bit_image(path, values):
    """16 bits for each channel, which Pillow cannot write in colour."""
    height, width = values.shape[:2]
    values = values.astype(">u2")
    if values.ndim == 2:
        Image.fromarray(values.astype(np.uint16)).save(path)
    elif path.suffix == ".ppm":
        path.write_bytes(b"P6 %d %d 65535\n" % (width, height) + values.tobytes())
    else:
        header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
        chunks = b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in values)), b"IEND"
        body = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
        path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(body))
    return path


@pytest.mark.parametrize(
    ("name", "channel_count", "has_alpha"),
    [
        ("a.png", 1, False),
        ("a.tif", 1, False),
        ("a.png", 1, True),
        ("a.png", 3, False),
        ("a.png", 3, True),
        ("a.ppm", 3, False),
    ],
)
def test_16_bit_image_must_use_its_range(tmp_path, name, channel_count, has_alpha):
    def round_trip(values):
        channels = [values] * channel_count + [np.full_like(values, 65535)] * has_alpha
        return read_image(save_16_bit_image(tmp_path / name, np.dstack(channels).squeeze()))

    ramp = np.tile(RAMP, (8, 8)).astype(np.uint16)
    np.testing.assert_array_equal(round_trip(ramp * 257), np.dstack([ramp] * 3))
    for scale in (1, 16):  # 8-bit and 12-bit data
        for hot_pixels in (0, 1, 5):
            values = ramp * scale
            values[0, :hot_pixels] = 65535
            with pytest.raises(ValueError, match="white level is unknown"):
                round_trip(values)


def test_sparse_16_bit_mask_is_accepted(tmp_path):
    mask = np.zeros((32, 32), np.uint16)
    mask[3, 3] = 65535
    assert np.asarray(read_image(save_16_bit_image(tmp_path / "mask.png", mask))).sum() == 3 * 255


@pytest.mark.parametrize("stored", [255 - RAMP, (255 - RAMP).astype(np.uint16) * 257])
def test_a_tiff_whose_zero_is_white_is_not_inverted(tmp_path, stored):
    Image.fromarray(stored).save(tmp_path / "scan.tif")
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    (tmp_path / "scan.tif").write_bytes((tmp_path / "scan.tif").read_bytes().replace(black_is_zero, white_is_zero))
    np.testing.assert_array_equal(np.asarray(read_image(tmp_path / "scan.tif"))[..., 0], RAMP)


def test_crop_selects_its_box_and_negative_scale_flips():
    images = torch.rand(2, 3, 8, 12)
    crops = torch.tensor([[[0.5, 0.5], [0.5, -0.5]], [[-0.5, 0.5], [-0.5, 0.0]]])
    expected = torch.stack([images[0, :, :4, 6:], images[1, :, 2:6, :6].flip(-1)])
    torch.testing.assert_close(pixels.crop_images(images, crops, (4, 6)), expected)


@pytest.mark.parametrize("width", [300, 600])
def test_crop_distribution_matches_torchvision(width):
    scale, shift = pixels.sample_crops(np.full(1000, width / 300), np.random.RandomState(0)).unbind(1)
    assert (scale.abs() + shift.abs()).max() <= 1 + 1e-6
    assert 0.45 < (scale[:, 0] < 0).float().mean() < 0.55 and scale[:, 1].min() > 0
    image = torch.empty(3, 300, width)
    boxes = torch.tensor(
        [transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1000)]
    )
    expected = boxes[:, [3, 2]] / torch.tensor([width, 300])
    quartiles = torch.tensor([0.25, 0.5, 0.75])
    torch.testing.assert_close(scale.abs().quantile(quartiles, 0), expected.quantile(quartiles, 0), rtol=0, atol=0.05)


def test_center_crop_matches_torchvision():
    image = Image.fromarray(np.random.RandomState(0).randint(0, 256, (96, 144, 3), dtype=np.uint8))
    actual = pixels.InputFormat((56, 56), Image.Resampling.BILINEAR, (), ()).crop_center(image)
    expected = transforms.CenterCrop(56)(transforms.Resize(64)(image))
    np.testing.assert_allclose(actual.transpose(1, 2, 0), expected, atol=1)
