"""Decodes an image to the RGB pixels that a viewer shows, within a budget of memory.

`load_image` decodes it once to refuse a bad one and to digest its pixels, before its request joins a queue.
The `ImageHandle` that it gives holds no decoded pixels, and decodes again when the tower needs them.
"""

import base64
import hashlib
import io
import re
import stat
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from fleetwing.errors import RequestError, format_size

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

STRIP_PIXELS = 1 << 18
MAX_BYTES = 64 << 20
MAX_PIXELS = 80_000_000
MAX_JPEG_PIXELS = 4 * MAX_PIXELS  # Above MAX_PIXELS, its decoder is asked for half the width and height.
MAX_SIDE = 65_535  # A resize's table of coefficients grows with the side, however few the pixels.
PIXEL_BYTES = 4  # Pillow pads RGB.
# The most bytes a pixel that decoding takes, the image included. Pillow knows many more formats. Some are
# rarely exercised, and EPS runs Ghostscript.
FORMATS = {"PNG": 4, "JPEG": 4, "WEBP": 18, "GIF": 8, "BMP": 6, "TIFF": 12, "AVIF": 20, "PPM": 16}
_STRIP_COPIES = 8  # on its way from any mode to RGB
_BASE64_COPIES = 3

_DATA_URL_HEAD = re.compile(r"\s*data:[^,]{0,256}?(;base64)?,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")

# Several requests may share a caller's image, which has one file position and is decoded in place.
_first_use = threading.Lock()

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

Size = tuple[int, int]
Box = tuple[int, int, int, int]  # left, top, right and bottom
ImageData = bytes | str | Path | Image.Image  # A string is a data URL.


class ImageMemoryError(RequestError):
    """Work on an image would take more memory than it was given."""


def require_memory(what: str, needed: int, budget: int) -> None:
    if needed > budget:
        raise ImageMemoryError(
            f"{what} needs {format_size(needed)} to decode, but the memory budget has {format_size(budget)} "
            "for that. Give it more memory, or send fewer pixels"
        )


@dataclass(frozen=True)
class ImageHandle:
    """An image that is known to decode. It is decoded again when needed, so a queue holds no pixels."""

    width: int
    height: int
    digest: bytes  # of the shape and the pixels, whatever file they came in
    source: ImageData = field(repr=False, compare=False)
    decoding_bytes: int = 0  # the most memory that reading it takes
    low_detail: bool = False  # as OpenAI's `detail` asks: one tile, or about as many pixels

    def resized(
        self, sizes: Sequence[Size], resample: Image.Resampling, boxes: Sequence[Box] = ()
    ) -> list[Image.Image]:
        """The image as a viewer shows it, at each size, with the pixels that `Image.resize` would give.

        With `boxes`, it is cropped to one for each size first.
        """
        narrowed = self._narrowed(self.narrowed_sizes(sizes, boxes), resample, self._boxes(sizes, boxes))
        return [image.resize(size, resample) for image, size in zip(narrowed, sizes, strict=True)]

    def narrowed_sizes(self, sizes: Sequence[Size], boxes: Sequence[Box] = ()) -> list[Size]:
        """The sizes that can be reached a strip at a time, as Pillow resizes rows before columns.

        Where the height shrinks far more than the width, it may begin with columns, so rows stay whole.
        """
        crops = [(right - left, bottom - top) for left, top, right, bottom in self._boxes(sizes, boxes)]
        return [
            (width if height - size[1] > max(2 * (width - size[0]), 0) else size[0], height)
            for (width, height), size in zip(crops, sizes, strict=True)
        ]

    def _boxes(self, sizes: Sequence[Size], boxes: Sequence[Box]) -> Sequence[Box]:
        return boxes or [(0, 0, self.width, self.height)] * len(sizes)

    def _narrowed(
        self, sizes: list[Size], resample: Image.Resampling, boxes: Sequence[Box]
    ) -> list[Image.Image]:
        with _naming(self.source):
            view = RGBView(_open(self.source, sys.maxsize)[0])
            images = [Image.new("RGB", size) for size in sizes]
            digest = _new_digest(view) if isinstance(self.source, Path | Image.Image) else None
            for top, strip in view.strips():
                if digest:
                    digest.update(strip.tobytes())
                for image, (left, first, right, last) in zip(images, boxes, strict=True):
                    if top < last and first < top + strip.height:  # Pasting drops the rows outside.
                        rows = (
                            strip
                            if right - left == strip.width
                            else strip.crop((left, 0, right, strip.height))
                        )
                        image.paste(rows.resize((image.width, strip.height), resample), (0, top - first))
            if digest and digest.digest() != self.digest:
                raise _UnfitError("was changed while its request waited")
        return images


def load_image(source: ImageData, budget: int = sys.maxsize, copy_bytes: int = sys.maxsize) -> ImageHandle:
    """Checks an image within `budget` bytes. A file or a PIL image is copied, if `copy_bytes` allow."""
    with _naming(source):
        image, file, needed = _open(source, budget)
        view, copy = RGBView(image), None
        if isinstance(source, Path | Image.Image):  # Their owner may change them.
            if file is not None:
                source = file if len(file) <= copy_bytes else source
            elif PIXEL_BYTES * view.width * view.height <= copy_bytes:
                source = copy = Image.new("RGB", (view.width, view.height))
        digest = _new_digest(view)
        for top, strip in view.strips():
            digest.update(strip.tobytes())
            if copy:
                copy.paste(strip, (0, top))
    return ImageHandle(view.width, view.height, digest.digest(), source, needed)


def _new_digest(view: "RGBView") -> "hashlib._Hash":
    return hashlib.sha256(f"{view.width}x{view.height}:".encode())


class _UnfitError(Exception):
    """A fault of an image. Its text ends a sentence that begins with the image's name."""


@contextmanager
def _naming(source: ImageData) -> Iterator[None]:
    name = f"The image {source}" if isinstance(source, Path) else "The image"
    try:
        yield
    except RequestError:
        raise
    except _UnfitError as error:
        raise RequestError(f"{name} {error}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(f"{name} is too large: the limit is {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Each decoder fails in ways of its own.
        raise RequestError(f"{name} is truncated or damaged: {error}") from error


def _open(source: ImageData, budget: int) -> tuple[Image.Image, bytes | None, int]:
    """The image, the file that it is in, if any, and the memory that decoding it takes."""
    if isinstance(source, Image.Image):
        return _open_callers(source, budget)
    unpacking = 0
    if isinstance(source, str):
        require_memory("The data URL", unpacking := _BASE64_COPIES * len(source), budget)
        file = _data_of(source)
    else:
        file = _read_file(source, budget) if isinstance(source, Path) else source
    image, needed = _open_file(file)
    require_memory(f"An image of {image.width} x {image.height}", needed, budget)
    return image, file, max(needed, unpacking)


def _open_callers(image: Image.Image, budget: int) -> tuple[Image.Image, bytes | None, int]:
    if image.format == "EPS":
        raise _UnfitError("is PostScript, which is a program. Convert it to PNG")
    _check_size(image, MAX_JPEG_PIXELS)
    name, needed = f"An image of {image.width} x {image.height}", _strip_bytes(image)
    with _first_use:
        # Pixels decoded in place would stay for as long as the caller has the image, so read its file.
        if stream := getattr(image, "fp", None):
            with suppress(_UnfitError):
                require_memory(name, min(stream.seek(0, io.SEEK_END), MAX_BYTES), budget)
                stream.seek(0)
                file = stream.read(MAX_BYTES + 1)
                twin, decoding = _open_file(file)
                is_halved = twin.size != image.size and image.width * image.height > MAX_PIXELS
                is_same = (twin.mode, twin.info, 0) == (image.mode, image.info, image.tell())
                if is_same and (twin.size == image.size or is_halved):
                    require_memory(name, decoding, budget)
                    return twin, file, decoding
            require_memory(name, _decoder_bytes(image), budget)
        image.load()
    return image, None, needed


def _read_file(path: Path, budget: int) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for a writer.
            raise _UnfitError("is not a file")
        require_memory(f"The image {path}", min(status.st_size, MAX_BYTES), budget)
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise _UnfitError("does not exist") from None
    except RequestError:
        raise
    except (OSError, ValueError) as error:
        raise _UnfitError(f"cannot be read: {getattr(error, 'strerror', error)}") from None


def _data_of(url: str) -> bytes:
    """A data URL's bytes. Its base64 may have line breaks, no padding, or the URL-safe alphabet."""
    head = _DATA_URL_HEAD.match(url)
    if head is None:
        raise RequestError("A data URL must start like data:image/png;base64, with the comma")
    try:
        data = unquote_to_bytes(url[head.end() :])
        if not head[1]:
            return data
        data = data.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except ValueError as error:
        raise RequestError(f"The data URL is not valid base64: {error}") from None


def _open_file(file: bytes) -> tuple[Image.Image, int]:
    """Reads the header alone. Also gives the memory that decoding takes, with the file's own."""
    if len(file) > MAX_BYTES:
        raise _UnfitError(f"is too large: the limit is {MAX_BYTES >> 20} MiB")
    if file.startswith(b"\xff\xd8\xff"):
        return _open_jpeg(file)
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    try:
        image = Image.open(io.BytesIO(file), formats=formats)
    except UnidentifiedImageError:
        if not file:
            raise _UnfitError("is empty") from None
        raise _UnfitError(f"is damaged, or in none of these formats: {', '.join(formats)}") from None
    _check_size(image, MAX_PIXELS)
    return image, len(file) + _decoder_bytes(image)


def _open_jpeg(file: bytes) -> tuple[Image.Image, int]:
    """Opens a JPEG without `Image.open`, which takes the largest photos of phones for an attack."""
    stream = io.BytesIO(file)
    image = JpegImagePlugin.jpeg_factory(stream)
    _check_size(image, MAX_JPEG_PIXELS)
    pixels, coefficients = image.width * image.height, 0
    # Unless the first scan holds all of the image, the decoder keeps 16 bits for every sample.
    first_scan = stream.tell() - (8 + 2 * image.layers)
    if image.info.get("progressive") or not file.startswith(b"\xff\xda", first_scan):
        samples = [across * down for _, across, down, _ in image.layer]
        coefficients = 2 * pixels * sum(samples) // max(samples)
    if pixels > MAX_PIXELS:
        image.draft(None, (image.width // 2, image.height // 2))
    return image, len(file) + _decoder_bytes(image) + coefficients


def _decoder_bytes(image: Image.Image) -> int:
    each = FORMATS.get(image.format or "", PIXEL_BYTES)
    if image.format == "PNG" and getattr(image, "is_animated", False):
        each += 2 * PIXEL_BYTES  # Pillow makes ready what the next frame is drawn on.
    return each * image.width * image.height + _strip_bytes(image)


def _strip_bytes(image: Image.Image) -> int:
    return _STRIP_COPIES * PIXEL_BYTES * min(image.width * image.height, STRIP_PIXELS)


def _check_size(image: Image.Image, most: int) -> None:
    width, height = image.size
    if not width or not height:
        raise _UnfitError("has no pixels")
    if width * height > most or max(width, height) > MAX_SIDE:
        raise _UnfitError(
            f"is too large at {width} x {height}: the limit is {most:,} pixels, {MAX_SIDE:,} a side"
        )


class RGBView:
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
        """Its strips from the top down, each with the number of its first row."""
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
    except Exception:  # Viewers show an image whose metadata is damaged.
        return None


def _finite(image: Image.Image) -> NDArray[np.float32]:
    return np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)


def _to_8_bits(image: Image.Image, white: float) -> Image.Image:
    """Scales `white` to 255. Pillow's own conversion clips there, which leaves a 16-bit image white."""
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
