"""Image files as people save them read as a viewer shows them, and bad ones are refused with the cause."""

import io
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, features
from support.random_vision_models import random_image

from fleetwing.errors import RequestError
from fleetwing.frontend.vision import images as viewing
from fleetwing.frontend.vision.images import load_image

IMAGE = random_image(31, 18)
PIXELS = np.asarray(IMAGE)
GREY = np.asarray(IMAGE.convert("L"))
HOLE = np.s_[3:9, 5:20]


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.fixture(autouse=True)
def several_strips(monkeypatch):
    monkeypatch.setattr(viewing, "STRIP_PIXELS", 130)


def pixels_of(handle):
    return handle.resized([(handle.width, handle.height)], Image.Resampling.NEAREST)[0]


def assert_seen_as(file, expected, within=0):
    """Whether we open the file, or the caller does."""
    expected = np.dstack([expected] * 3) if expected.ndim == 2 else expected
    (loaded := Image.open(io.BytesIO(file))).load()
    for source in (file, Image.open(io.BytesIO(file)), loaded):
        handle = load_image(source)
        assert (handle.height, handle.width, 3) == expected.shape
        assert np.abs(np.asarray(pixels_of(handle), int) - expected).max() <= within


def with_hole(pixels, value):
    pixels = pixels.copy()
    pixels[HOLE] = value
    return pixels


@pytest.mark.parametrize(
    ("kind", "options", "within"),
    [
        *((kind, {}, 0) for kind in ("PNG", "BMP", "TIFF", "PPM")),
        ("WEBP", {"lossless": True}, 0),
        ("JPEG", {"quality": 100, "subsampling": 0, "progressive": True}, 4),
        ("AVIF", {"quality": 100, "subsampling": "4:4:4"}, 4),
    ],
)
def test_formats(kind, options, within):
    if kind == "AVIF" and not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    assert_seen_as(saved(IMAGE, kind, **options), PIXELS, within)


# How a camera stores an upright scene under each orientation tag.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_every_orientation_comes_upright(kind):
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
    for orientation, stored in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        assert_seen_as(saved(Image.fromarray(stored), kind, exif=exif, **options), PIXELS, 4)


@pytest.mark.parametrize("metadata", [{"exif": b"Exif\0\0junk" * 3}, {"icc_profile": b"junk" * 50}])
def test_damaged_metadata_is_ignored(metadata):
    assert_seen_as(saved(IMAGE, **metadata), PIXELS)


def test_alpha_is_flattened_on_white():
    alpha = np.random.default_rng(0).integers(0, 256, GREY.shape, np.uint8)
    share = alpha / 255
    assert_seen_as(saved(Image.fromarray(np.dstack([GREY, alpha]))), GREY * share + 255 * (1 - share), 1)
    share = share[..., None]
    assert_seen_as(saved(Image.fromarray(np.dstack([PIXELS, alpha]))), PIXELS * share + 255 * (1 - share), 1)


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_palettes_and_their_transparent_entry(kind):
    palette = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)
    image = Image.fromarray(with_hole(GREY | 1, 0))
    image.putpalette(palette.tobytes())
    assert_seen_as(saved(image, kind), palette[np.asarray(image)])
    assert_seen_as(saved(image, kind, transparency=0), with_hole(palette[GREY | 1], 255))


def test_a_transparent_colour():
    for pixels, key in ((PIXELS | 1, (0, 0, 0)), (GREY | 1, 0)):
        assert_seen_as(saved(Image.fromarray(with_hole(pixels, 0)), transparency=key), with_hole(pixels, 255))
    deep = Image.fromarray(with_hole((GREY | 1).astype(np.uint16) * 257, 0))
    assert_seen_as(saved(deep, transparency=0), with_hole(GREY | 1, 255))


def test_greys_of_every_depth():
    assert_seen_as(saved(Image.fromarray(GREY)), GREY)
    assert_seen_as(saved(Image.fromarray(GREY > 128)), (GREY > 128) * 255)
    for kind in ("PNG", "TIFF", "PPM"):
        assert_seen_as(saved(Image.fromarray(GREY.astype(np.uint16) * 257), kind), GREY)
        assert_seen_as(saved(Image.fromarray(GREY.astype(np.uint16) // 2), kind), 0 * GREY)
    for values in (GREY / np.float32(255), GREY.astype(np.float32), GREY.astype(np.int32)):
        assert_seen_as(saved(Image.fromarray(values), "TIFF"), GREY)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk(kind):
    inks = Image.frombytes("CMYK", IMAGE.size, np.dstack([255 - PIXELS, 0 * GREY]).tobytes())
    assert_seen_as(saved(inks, kind, **({"quality": 100} if kind == "JPEG" else {})), PIXELS, 4)


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    assert_seen_as(saved(IMAGE, icc_profile=srgb), PIXELS, 1)
    assert_seen_as(saved(IMAGE, icc_profile=swapped), PIXELS[..., ::-1], 1)
    clear = Image.fromarray(np.dstack([PIXELS, with_hole(0 * GREY + 255, 0)]))
    assert_seen_as(saved(clear, icc_profile=swapped), with_hole(PIXELS[..., ::-1], 255), 1)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_the_first_frame_is_read(kind):
    file = saved(IMAGE, kind, save_all=True, append_images=[random_image(31, 18, seed=1)], lossless=True)
    assert_seen_as(file, PIXELS)


@pytest.mark.parametrize("mode", ["YCbCr", "HSV", "LAB", "RGBX", "RGBa", "La", "PA"])
def test_modes_that_only_memory_holds(mode):
    plain = Image.new("RGB", (4, 3), (102, 102, 102))
    steps = {"RGBa": ["RGBA"], "La": ["LA"], "PA": ["P"]}.get(mode, [])
    for step in (*steps, mode):
        plain = plain.convert(step)
    assert np.abs(np.asarray(pixels_of(load_image(plain)), int) - 102).max() <= 1


@pytest.mark.parametrize("resample", list(Image.Resampling)[:6])
def test_a_resize_in_strips_is_that_of_the_whole(resample):
    sizes = [(12, 7), (64, 64), (31, 5), (8, 18), (100, 3)]
    for ours, size in zip(load_image(saved(IMAGE)).resized(sizes, resample), sizes, strict=True):
        assert ours.tobytes() == IMAGE.resize(size, resample).tobytes()


def test_the_digest_follows_content_and_shape(tmp_path):
    (path := tmp_path / "image.jpg").write_bytes(saved(IMAGE, "BMP"))
    assert len({load_image(source).digest for source in (IMAGE, saved(IMAGE), path)}) == 1
    reshaped = Image.frombytes("RGB", IMAGE.size[::-1], IMAGE.tobytes())
    touched = IMAGE.copy()
    touched.putpixel((30, 17), tuple(PIXELS[17, 30] ^ [0, 0, 1]))
    assert len({load_image(source).digest for source in (IMAGE, reshaped, touched)}) == 3


def test_an_image_is_not_changed_by_its_owner(tmp_path):
    image = Image.new("RGB", (500, 400), "red")
    image.info["comment"] = "kept"
    image.save(path := tmp_path / "image.png")
    read = [load_image(image), load_image(path)]
    assert image.info == {"comment": "kept"}
    image.paste("blue", (0, 0, 500, 400))
    image.save(path)
    for handle in read:
        assert pixels_of(handle).getcolors() == [(500 * 400, (255, 0, 0))]
    for source in (image, path):  # With no room for a copy, a change is an error and never another answer.
        handle = load_image(source, copy_bytes=0)
        assert handle.source is source
        image.putpixel((0, 0), (image.getpixel((0, 0))[0] + 1, 0, 0))
        image.save(path)
        with pytest.raises(RequestError, match="was changed while its request waited"):
            pixels_of(handle)


def claiming(width, height):
    """A PNG whose header names a size, with hardly any data behind it."""
    file = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


LARGE = random_image(200, 200)
BAD = {
    "empty": (b"", "is empty"),
    "text": (b"<html>Not found</html>", "in none of these formats: PNG, JPEG"),
    "SVG": (b'<svg xmlns="http://www.w3.org/2000/svg"/>', "in none of these formats"),
    "EPS": (saved(IMAGE, "EPS"), "in none of these formats"),
    "opened EPS": (Image.open(io.BytesIO(saved(IMAGE, "EPS"))), "PostScript"),
    **{f"cut {k}": (saved(LARGE, k)[:-2000], "truncated or damaged") for k in ("PNG", "JPEG", "GIF", "WEBP")},
    "opened and cut": (Image.open(io.BytesIO(saved(LARGE)[:-2000])), "truncated or damaged"),
    "no pixels": (Image.new("RGB", (0, 5)), "has no pixels"),
    "many pixels": (claiming(9000, 9000), "too large at 9000 x 9000"),
    "far too many": (claiming(60_000, 60_000), "too large.*80,000,000 pixels"),
    "long": (claiming(70_000, 1), "too large at 70000 x 1"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_images_are_refused_with_the_cause(name):
    source, cause = BAD[name]
    with pytest.raises(RequestError, match=cause):
        load_image(source)


def test_bad_files_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("fleetwing.frontend.vision.images.MAX_BYTES", 1 << 20)
    (tmp_path / "big").write_bytes(saved(IMAGE) + bytes(1 << 20))
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    causes = {"missing": "does not exist", "folder": "is not a file", "pipe": "is not a file"}
    for name, cause in (
        causes | {"big": "is too large: the limit is 1 MiB", "big/x": "cannot be read"}
    ).items():
        with pytest.raises(RequestError, match=f"{name} {cause}"):
            load_image(tmp_path / name)
