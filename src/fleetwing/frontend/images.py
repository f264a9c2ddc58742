"""From an image part of a message to a picture. Nothing is ever fetched."""

import os
import reprlib
from concurrent.futures import Future

from PIL import Image

from fleetwing.errors import RequestError
from fleetwing.frontend.text.messages import ImagePart, image_path, url_scheme
from fleetwing.vision.pictures import Picture
from fleetwing.vision.reader import PictureReader


def picture_of(part: ImagePart, reader: PictureReader) -> Future[Picture]:
    source = part.source
    if isinstance(source, Picture):
        known: Future[Picture] = Future()
        known.set_result(source)
        return known
    if isinstance(source, str) and url_scheme(source) == "data":
        return reader.read(source, low_detail=part.low_detail)
    if part.is_url:
        raise RequestError(f"url must be a data URL (data:image/png;base64,...), not {reprlib.repr(source)}")
    if isinstance(source, str | os.PathLike):
        if (path := image_path(os.fsdecode(source))) is None:
            raise RequestError(
                f"Images are never fetched: download {reprlib.repr(source)}, and give its path"
            )
        return reader.read(path)
    if isinstance(source, bytes | Image.Image):
        return reader.read(source)
    raise RequestError(f"image must be a path, a file's bytes or a PIL image, not {type(source).__name__}")
