"""`load_image` gives what a viewer shows, and `to_image` is its inverse."""

import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

import tilery as ty
from tilery import zoo

RGB = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
DEEP = np.array([[0, 1, 255, 256], [4095, 32768, 65534, 65535]], np.uint16)


def pixels(path, **options):
    """As height × width × channels, in bytes."""
    return ty.load_image(path, dtype="uint8", **options)[0].transpose(1, 2, 0)


@pytest.fixture
def saved(tmp_path):
    def save(image, suffix=".png", **options):
        path = tmp_path / f"image{suffix}"
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
        return path

    return save


def png(width, height, depth, colour_type, rows):
    """For what Pillow cannot write."""
    chunks = [
        b"IHDR" + struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in rows)),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def linear_profile(space):
    """An ICC profile with a gamma of 1. The RGB one has sRGB's primaries, with red and blue exchanged."""

    def xyz(*values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(v * 65536) for v in values))

    white, curve = xyz(0.9642, 1, 0.8249), b"curv" + bytes(8)
    tags = {b"wtpt": white, b"kTRC": curve}
    if space == b"RGB ":
        tags = {b"wtpt": white, b"rTRC": curve, b"gTRC": curve, b"bTRC": curve}
        tags[b"bXYZ"] = xyz(0.4361, 0.2225, 0.0139)
        tags[b"gXYZ"] = xyz(0.3851, 0.7169, 0.0971)
        tags[b"rXYZ"] = xyz(0.1431, 0.0606, 0.7141)
    table, data, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, tag in tags.items():
        table, data = table + name + struct.pack(">2I", start + len(data), len(tag)), data + tag
    header = struct.pack(">I4xI4s4s4s12x4s28x", start + len(data), 2 << 24, b"mntr", space, b"XYZ ", b"acsp")
    return (header + white[8:]).ljust(128, b"\0") + table + data


def test_rgb_is_nchw_from_0_to_1(saved):
    x = ty.load_image(saved(RGB))
    assert (x.shape, x.dtype, x.flags.c_contiguous, x.flags.writeable) == ((1, 3, 6, 10), "float32", 1, 1)
    np.testing.assert_array_equal(x[0], RGB.transpose(2, 0, 1).astype(np.float32) / 255)


@pytest.mark.parametrize("dtype", [np.float32, "float16", np.uint8, "uint16", "unorm8"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_to_image_is_the_inverse(saved, dtype, channels):
    stored = np.dstack([RGB, RGB[::-1, :, :1]])[..., :channels].squeeze()
    image = ty.to_image(ty.load_image(saved(stored), channels=channels, dtype=dtype))
    np.testing.assert_array_equal(np.asarray(image), stored)


def test_bytes_feed_a_unorm_input(saved):
    graph = ty.Graph(ty.relu(ty.image("x", channels=3, format="unorm8"), name="y"))
    y = ty.compile(graph, modes=["input_user"]).run(ty.load_image(saved(RGB), dtype="uint8"))["y"]
    np.testing.assert_allclose(y, ty.load_image(saved(RGB)), atol=1e-6)


@pytest.mark.parametrize("stored", [RGB, DEEP], ids=["8-bit", "16-bit"])
def test_size_is_height_then_width(saved, stored):
    x = ty.load_image(saved(stored), (12, 7))
    assert x.shape == (1, 3, 12, 7) and x.min() >= 0 and x.max() <= 1
    assert ty.load_image(saved(stored), 5, channels=4).shape == (1, 4, 5, 5)


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize(
    ("orientation", "upright"),
    [(1, RGB), (2, RGB[:, ::-1]), (3, RGB[::-1, ::-1]), (6, np.rot90(RGB, -1)), (8, np.rot90(RGB))],
)
def test_exif_orientation(saved, suffix, orientation, upright):
    exif = Image.Exif()
    exif[0x0112] = orientation
    np.testing.assert_array_equal(pixels(saved(RGB, suffix, exif=exif)), upright)


def test_damaged_metadata_is_ignored(saved):
    np.testing.assert_array_equal(pixels(saved(RGB, exif=b"Exif\0\0nonsense", icc_profile=b"nonsense")), RGB)


def test_grey(saved):
    np.testing.assert_array_equal(pixels(saved(RGB[..., 0])), RGB[..., :1].repeat(3, 2))
    np.testing.assert_array_equal(pixels(saved(RGB[..., 0] > 99))[..., 0], (RGB[..., 0] > 99) * 255)
    np.testing.assert_allclose(pixels(saved(RGB), channels=1)[..., 0], RGB @ [0.299, 0.587, 0.114], atol=0.51)


@pytest.mark.parametrize("suffix", [".png", ".gif"])
def test_palette_with_a_transparent_entry(saved, suffix):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([10, 20, 30, 200, 0, 0])
    assert pixels(saved(image, suffix)).tolist() == [[[10, 20, 30], [200, 0, 0]]]
    assert pixels(saved(image, suffix, transparency=1)).tolist() == [[[10, 20, 30], [255, 255, 255]]]


def test_alpha_shows_white(saved):
    rgba = np.array([[[0, 100, 0, 255], [0, 0, 0, 0], [0, 0, 255, 51]]], np.uint8)
    assert pixels(saved(rgba)).tolist() == [[[0, 100, 0], [255, 255, 255], [204, 204, 255]]]
    assert pixels(saved(rgba[..., [1, 3]]), channels=1).ravel().tolist() == [100, 255, 204]


@pytest.mark.parametrize("suffix", [".jpg", ".tiff"])
def test_cmyk(saved, suffix):
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 51))
    np.testing.assert_allclose(pixels(saved(red, suffix))[0, 0], [204, 0, 0], atol=2)


def test_embedded_profiles_are_converted_to_srgb(saved):
    colour = pixels(saved(Image.new("RGB", (1, 1), (128, 0, 0)), icc_profile=linear_profile(b"RGB ")))
    np.testing.assert_allclose(colour[0, 0], [0, 0, 188], atol=2)  # half of the light is 188 in sRGB
    for half in (np.uint8([[128]]), np.uint16([[32768]])):
        np.testing.assert_allclose(pixels(saved(half, icc_profile=linear_profile(b"GRAY"))), 188, atol=1)


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".pgm"])
def test_16_bit_grey_keeps_every_bit(saved, suffix):
    np.testing.assert_array_equal(ty.load_image(saved(DEEP, suffix), channels=1, dtype="uint16")[0, 0], DEEP)
    np.testing.assert_allclose(ty.load_image(saved(DEEP, suffix))[0, 2], DEEP / 65535, rtol=1e-6)


def test_16_bit_grey_with_a_transparent_value(saved):
    path = saved(DEEP, transparency=256)
    shown = ty.load_image(path, channels=1, dtype="uint16")[0, 0]
    np.testing.assert_array_equal(shown, np.where(DEEP == 256, 65535, DEEP))
    np.testing.assert_array_equal(pixels(path, channels=4)[..., 3], (DEEP != 256) * 255)


def test_16_bit_tiff_in_which_zero_is_white(saved):
    path = saved(DEEP, ".tiff", tiffinfo={262: 0})
    np.testing.assert_array_equal(ty.load_image(path, channels=1, dtype="uint16")[0, 0], 65535 - DEEP)


def test_16_bit_colour(tmp_path):
    (tmp_path / "deep.png").write_bytes(png(10, 6, 16, 2, RGB.astype(np.uint16) * 257))
    np.testing.assert_array_equal(pixels(tmp_path / "deep.png"), RGB)


def test_floats_are_clamped_and_wide_integers_refused(saved):
    assert pixels(saved(np.float32([[-1, 0.2, 7, np.nan]]), ".tiff"))[0, :, 0].tolist() == [0, 51, 255, 0]
    with pytest.raises(ty.UnsupportedError, match="-5 to 70000"):
        ty.load_image(saved(np.int32([[-5, 70000]]), ".tiff"))


def test_the_zoo_sees_the_same_picture(saved):
    clear = zoo.imagenet_input(saved(Image.new("RGBA", (9, 9))), size=4)
    np.testing.assert_array_equal(clear, zoo.imagenet_input(Image.new("I;16", (9, 9), 65535), size=4))


def test_bad_files(saved, tmp_path):
    whole = saved(RGB).read_bytes()
    cases = [
        (b"", ty.FileError, "no format"),
        (b"<html>", ty.FileError, "no format"),
        (whole[:100], ty.FileError, "truncated"),
        (png(10**5, 10**5, 16, 2, []), ty.MemoryLimitError, "exceeds limit"),
        (saved(RGB, ".eps").read_bytes(), ty.UnsupportedError, "PostScript"),
    ]
    for content, error, words in cases:
        (tmp_path / "bad.png").write_bytes(content)
        with pytest.raises(error, match=rf"bad\.png.*{words}"):
            ty.load_image(tmp_path / "bad.png")
    for path in (tmp_path / "absent.png", tmp_path):
        with pytest.raises(ty.FileError, match="cannot read the image"):
            ty.load_image(path)
    with pytest.raises(ty.ArgumentError, match="a path cannot hold a zero byte"):
        ty.load_image("nul\0.png")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"size": 0}, ty.ArgumentError, "size"),
        ({"size": (1, 2, 3)}, ty.ArgumentError, "height, width"),
        ({"size": 10**6}, ty.MemoryLimitError, "limit"),
        ({"channels": 2}, ty.ArgumentError, "1 for grey"),
        ({"dtype": "int64"}, ty.DTypeError, "int64"),
        ({"dtype": "photo"}, ty.DTypeError, "photo"),
        ({"path": RGB}, ty.DTypeError, "ndarray"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        ty.load_image(**{"path": Image.fromarray(RGB)} | options)


def test_to_image_clamps_and_copies():
    assert np.asarray(ty.to_image([[-np.inf, -1, 0.2, 1e300]])).tolist() == [[0, 0, 51, 255]]
    assert np.asarray(ty.to_image(np.array([[True, False]]))).tolist() == [[255, 0]]
    grey = np.full((1, 2, 2), 7, np.uint8)
    image = ty.to_image(grey)
    grey[:] = 0
    assert image.getpixel((0, 0)) == 7


@pytest.mark.parametrize(
    ("array", "error", "words"),
    [
        (RGB[None], ty.ShapeError, r"transpose\(0, 3, 1, 2\)"),
        (RGB, ty.ShapeError, r"transpose\(2, 0, 1\)"),
        (np.zeros((2, 3, 8, 8)), ty.ShapeError, "batch of 2"),
        (np.zeros((1, 2, 8, 8)), ty.ShapeError, "has 2$"),
        (np.zeros((1, 3, 0, 8)), ty.ShapeError, "expected shape"),
        (np.zeros(8), ty.ShapeError, "expected shape"),
        (np.float32([[0, np.nan]]), ty.ArgumentError, "1 of the 2 values are NaN"),
        (np.int64([[0, 256]]), ty.ArgumentError, "0 to 256"),
        ({"y": RGB}, ty.DTypeError, "dict"),
    ],
)
def test_arrays_that_are_no_image(array, error, words):
    with pytest.raises(error, match=words):
        ty.to_image(array)


def test_importing_tilery_leaves_pillow_alone():
    script = "import sys, tilery; print('PIL' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Image.new("RGB", (1, 1), "red").save(tmp_path / "red.png")
    assert ty.load_image("~/red.png").ravel().tolist() == [1, 0, 0]
