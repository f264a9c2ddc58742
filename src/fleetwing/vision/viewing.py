"""Turns any image that Pillow opens into the RGB pixels that a viewer shows."""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

STRIP_PIXELS = 1 << 18

_Turn = Image.Transpose
_UPRIGHT = {
    2: _Turn.FLIP_LEFT_RIGHT,
    3: _Turn.ROTATE_180,
    4: _Turn.FLIP_TOP_BOTTOM,
    5: _Turn.TRANSPOSE,
    6: _Turn.ROTATE_270,
    7: _Turn.TRANSVERSE,
    8: _Turn.ROTATE_90,
}
_SIDEWAYS = (_Turn.TRANSPOSE, _Turn.ROTATE_270, _Turn.TRANSVERSE, _Turn.ROTATE_90)
_TOP_IS_STORED_LAST = (_Turn.ROTATE_180, _Turn.FLIP_TOP_BOTTOM, _Turn.TRANSVERSE, _Turn.ROTATE_90)


class View:
    """An image upright, in sRGB and flattened on white. It comes in strips, so no step copies all of it."""

    def __init__(self, image: Image.Image) -> None:
        image.load()
        self._image = image
        self._turn = _turn(image)
        self.width, self.height = image.size[::-1] if self._turn in _SIDEWAYS else image.size
        self._white = self._white_level() if image.mode == "F" or image.mode.startswith("I") else None
        self._mode = {"CMYK": "CMYK"}.get(image.mode, "L" if Image.getmodebase(image.mode) == "L" else "RGB")
        self._to_srgb = _srgb_transform(image.info.get("icc_profile"), self._mode)

    def strips(self) -> Iterator[tuple[int, Image.Image]]:
        """From the top down, each with the number of its first row."""
        for top, strip in self._stored_strips():
            strip = self._in_rgb(strip)
            yield top, strip if self._turn is None else strip.transpose(self._turn)

    def _stored_strips(self) -> Iterator[tuple[int, Image.Image]]:
        rows = max(STRIP_PIXELS // self.width, 1)
        for top in range(0, self.height, rows):
            start, end = top, min(top + rows, self.height)
            if self._turn in _TOP_IS_STORED_LAST:
                start, end = self.height - end, self.height - start
            box = (start, 0, end, self.width) if self._turn in _SIDEWAYS else (0, start, self.width, end)
            yield top, self._image.crop(box)

    def _in_rgb(self, strip: Image.Image) -> Image.Image:
        if self._white is not None:
            strip = _to_8_bits(strip, self._white)
        alpha = None
        if strip.has_transparency_data:
            strip = strip.convert("LA" if self._mode == "L" else "RGBA")
            alpha = strip.getchannel("A")
        strip = strip.convert(self._mode)
        strip = self._to_srgb.apply(strip) if self._to_srgb else strip.convert("RGB")
        if alpha is None:
            return strip
        return Image.composite(strip, Image.new("RGB", strip.size, "white"), alpha)

    def _white_level(self) -> float:
        image = self._image
        if image.mode.startswith("I;16") or (image.format in ("PNG", "PPM") and image.mode == "I"):
            return 65535.0
        # Wider types state no range, so take the first usual one that holds the values.
        peak = max(float(_finite(strip).max()) for _, strip in self._stored_strips())
        return next(limit for limit in (1.0, 255.0, 65535.0, peak) if peak <= limit)


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a picture whose metadata is damaged.
        return None


def _finite(image: Image.Image) -> NDArray[np.float32]:
    return np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)


def _to_8_bits(image: Image.Image, white: float) -> Image.Image:
    """Pillow's own conversion clips at 255, which leaves a 16-bit picture white."""
    values = _finite(image)
    grey = Image.fromarray(np.rint(values.clip(0) * (255 / white)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _srgb_transform(profile: bytes | None, mode: str) -> "ImageCmsTransform | None":
    if profile:
        from PIL import ImageCms

        # Viewers ignore a profile that is damaged, or made for other channels.
        with suppress(OSError, ImageCms.PyCMSError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if not ImageCms.getProfileDescription(source).startswith("sRGB IEC61966"):
                return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
