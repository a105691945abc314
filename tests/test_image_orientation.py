"""Every EXIF orientation, in every format that has one, however the image is given."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin, features

import tilery as ty
from tilery import zoo
from tilery.cli import main

ORIENTATION = 0x0112
UPRIGHT = {
    1: lambda a: a,
    2: lambda a: a[..., ::-1],
    3: lambda a: a[..., ::-1, ::-1],
    4: lambda a: a[..., ::-1, :],
    5: lambda a: a.swapaxes(-1, -2),
    6: lambda a: a.swapaxes(-1, -2)[..., ::-1],
    7: lambda a: a.swapaxes(-1, -2)[..., ::-1, ::-1],
    8: lambda a: a.swapaxes(-1, -2)[..., ::-1, :],
}
"""From the standard's table of where the first row and the first column lie."""


def picture(mode, shape=(16, 24)):
    values = np.random.default_rng(0).integers(0, 256, (*shape, 4), np.uint8)
    if mode == "F":
        return Image.fromarray(values[..., 0] / np.float32(255))
    if mode.startswith("I"):
        deep = values[..., 0].astype({"I": "<i4", "I;16": "<u2", "I;16B": ">u2"}[mode])
        deep *= 251
        return Image.frombytes(mode, shape[::-1], deep.tobytes())
    return Image.fromarray(values if "A" in mode else values[..., :3]).convert(mode)


def exif(orientation):
    tags = Image.Exif()
    tags[ORIENTATION] = orientation
    return tags


def xmp(text):
    return f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description {text}</rdf:Description></x:xmpmeta>'


def encoded(image, kind, **options):
    if kind == "AVIF" and not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def assert_turned(content, plain, orientation, path):
    """`plain` is the same file with no orientation."""
    wanted = UPRIGHT[orientation](ty.load_image(io.BytesIO(plain), channels=4))
    path.write_bytes(content)
    with path.open("rb") as file, Image.open(path) as opened, Image.open(io.BytesIO(content)) as loaded:
        loaded.load()
        sources = path, file, io.BytesIO(content), opened, opened, loaded, loaded.copy()
        for number, source in enumerate(sources):
            np.testing.assert_array_equal(
                ty.load_image(source, channels=4), wanted, f"{orientation} {number}"
            )
        assert opened.filename == str(path)


TIFF_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "I;16", "I;16B", "I", "F")
FILES = [
    *(("TIFF", mode, {"compression": c}) for mode in TIFF_MODES for c in ("raw", "tiff_lzw")),
    *(("TIFF", mode, {"compression": "jpeg"}) for mode in ("L", "RGB", "YCbCr")),
    ("TIFF", "1", {"compression": "group4"}),
    ("TIFF", "RGB", {"compression": "packbits", "strip_size": 300}),
    ("TIFF", "YCbCr", {"compression": "tiff_adobe_deflate", "strip_size": 300}),
    ("TIFF", "L", {"big_tiff": True}),
    *(("PNG", mode, {}) for mode in ("1", "L", "P", "RGB", "RGBA", "I;16")),
    ("PNG", "P", {"transparency": 0}),
    *(("JPEG", mode, {}) for mode in ("L", "RGB", "CMYK")),
    ("JPEG", "RGB", {"progressive": True}),
    *((kind, mode, {}) for kind in ("WEBP", "AVIF") for mode in ("RGB", "RGBA")),
    ("WEBP", "RGB", {"lossless": True}),
    *((kind, "L", {"save_all": True}) for kind in ("TIFF", "PNG", "MPO", "WEBP")),
]


@pytest.mark.parametrize(("kind", "mode", "options"), FILES, ids=str)
def test_every_orientation(kind, mode, options, tmp_path):
    def file(orientation):
        more = {"append_images": [ImageOps.flip(picture(mode))]} if "save_all" in options else {}
        return encoded(picture(mode), kind, exif=exif(orientation).tobytes(), **options, **more)

    for orientation in UPRIGHT:
        assert_turned(file(orientation), file(1), orientation, tmp_path / "image")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    "spelling",
    ['tiff:Orientation="{}">', "><tiff:Orientation>{}</tiff:Orientation>"],
)
def test_xmp_serves_where_exif_says_nothing(kind, spelling, tmp_path):
    def file(orientation, tags):
        text, chunks = xmp(spelling.format(orientation)), PngImagePlugin.PngInfo()
        chunks.add_itxt("XML:com.adobe.xmp", text)
        tiff = {700: text.encode(), **tags}
        return encoded(picture("L"), kind, xmp=text.encode(), pnginfo=chunks, tiffinfo=tiff, exif=tags)

    plain, path = encoded(picture("L"), kind), tmp_path / "image"
    for orientation in UPRIGHT:
        assert_turned(file(orientation, Image.Exif()), plain, orientation, path)
        assert_turned(file(orientation, exif(6)), plain, 6, path)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    "odd",
    [
        (0x011A, 2, 4, b"72\0\0"),
        (0x0128, 2, 2, b"i\0\0\0"),
        (0x8769, 4, 1, b"\x7f" * 4),
        (0x0213, 9, 1, b"\xff" * 4),
    ],
    ids=["text for a ratio", "text for a number", "a pointer to nowhere", "a negative number"],
)
@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_an_odd_tag_does_not_hide_the_orientation(kind, order, odd, tmp_path):
    entries = struct.pack(f"{order}HHIH2xHHI4s", ORIENTATION, 3, 1, 6, *odd)
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 2)
    content = encoded(picture("RGB"), kind, exif=b"Exif\0\0" + start + entries + bytes(4))
    assert_turned(content, encoded(picture("RGB"), kind), 6, tmp_path / "image")


@pytest.mark.parametrize("orientation", [0, 9, 65535])
@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_a_number_that_is_no_orientation_turns_nothing(kind, orientation, tmp_path):
    content = encoded(picture("L"), kind, exif=exif(orientation))
    assert_turned(content, encoded(picture("L"), kind), 1, tmp_path / "image")


@pytest.mark.parametrize("orientation", UPRIGHT)
def test_sizes_crops_and_drafts_come_after_the_turn(orientation, tmp_path):
    path = tmp_path / "scan.tif"
    picture("L").save(path, exif=exif(orientation))
    upright = Image.fromarray(UPRIGHT[orientation](np.asarray(picture("L"))).copy())
    np.testing.assert_array_equal(ty.load_image(path, (5, 9)), ty.load_image(upright, (5, 9)))
    np.testing.assert_array_equal(zoo.imagenet_input(path, 8), zoo.imagenet_input(upright, 8))
    drafts = [Image.open(io.BytesIO(encoded(picture("RGB"), "JPEG", exif=exif(n)))) for n in (orientation, 1)]
    for draft in drafts:
        draft.draft("RGB", (12, 8))
    assert drafts[1].size == (12, 8)
    np.testing.assert_array_equal(ty.load_image(drafts[0]), UPRIGHT[orientation](ty.load_image(drafts[1])))


def test_an_image_that_pillow_has_turned_is_not_turned_again():
    options = {"exif": exif(6), "xmp": xmp('tiff:Orientation="6">').encode()}
    file = io.BytesIO(encoded(picture("RGB"), "JPEG", **options))
    np.testing.assert_array_equal(
        ty.load_image(ImageOps.exif_transpose(Image.open(file))), ty.load_image(file)
    )


def test_a_text_file_is_refused():
    with pytest.raises(ty.DTypeError, match=r"a binary file .* got StringIO"):
        ty.load_image(io.StringIO("photo.jpg"))


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ty.Graph(ty.relu(ty.image("x", 1), name="y")).save("m.tilery")
    for orientation in UPRIGHT:
        picture("I;16").save(f"{orientation}.tif", exif=exif(orientation))
    assert main(["run", "m.tilery", *(f"{n}.tif" for n in UPRIGHT), "-o", "{name}.npy"]) == 0
    for orientation, turn in UPRIGHT.items():
        wanted = turn(np.asarray(picture("I;16"))) / 65535
        np.testing.assert_allclose(np.load(f"{orientation}.npy")[0, 0], wanted, rtol=1e-6)
