"""From a picture's file to the upright RGB picture that a viewer would show."""

from __future__ import annotations

import contextlib
import io
import struct
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from ..errors import RequestError
from .reading import LONGEST_SIDE, MOST_PIXELS

#: A width and a height.
Size = tuple[int, int]
#: The bytes of a file, or a picture that the caller has opened.
Encoded = bytes | Image.Image

#: Pillow reads dozens of others, with decoders that have had less scrutiny.
_FORMATS = [
    PngImagePlugin.PngImageFile.format,
    JpegImagePlugin.JpegImageFile.format,
    WebPImagePlugin.WebPImageFile.format,
    GifImagePlugin.GifImageFile.format,
]
#: By the EXIF orientation, what makes a picture upright. From 5 on, that swaps its sides.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_LARGE = f"A picture may have {MOST_PIXELS:,} pixels, and {LONGEST_SIDE:,} a side."
_PNG_CHUNK = struct.Struct(">I4s")


def upright_size(picture: Encoded) -> Size:
    """Checks the limits and returns the size of what `decode` gives. It decodes no pixels of a file."""
    with _refusing_damage():
        image, orientation = _open(picture)
    return (image.height, image.width) if orientation >= 5 else image.size


def decode(picture: Encoded) -> Image.Image:
    """What is transparent becomes white, and an animation gives its first frame."""
    with _refusing_damage():
        image, orientation = _open(picture)
        image = _as_rgb(image)
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise RequestError(f"it is too large. {_TOO_LARGE}") from None
    except Image.UnidentifiedImageError:
        raise RequestError("it is not a PNG, JPEG, WebP or GIF file, or its header is damaged.") from None
    except Exception as error:  # Pillow's readers raise a dozen kinds, from OSError to SyntaxError.
        raise RequestError(f"it is damaged: {error!s:.200}.") from None


def _open(picture: Encoded) -> tuple[Image.Image, int]:
    """Reads the header, and returns the picture with its EXIF orientation."""
    image = Image.open(io.BytesIO(picture), formats=_FORMATS) if isinstance(picture, bytes) else picture
    if not 0 < image.width * image.height <= MOST_PIXELS or max(image.size) > LONGEST_SIDE:
        raise RequestError(f"it has {image.width:,} by {image.height:,} pixels. {_TOO_LARGE}")
    orientation = None
    # A viewer shows a picture whose metadata is damaged as it is stored.
    with contextlib.suppress(OSError, SyntaxError, TypeError, ValueError, struct.error):
        if isinstance(picture, bytes) and image.format == "PNG":
            # PNG's own `getexif` decodes all the pixels, since the EXIF chunk may follow them.
            image.info.update(_png_exif(picture).items())
            exif = Image.Image.getexif(image)
        else:
            exif = image.getexif()
        orientation = exif.get(ExifTags.Base.Orientation)
    return image, orientation if isinstance(orientation, int) and orientation in _TURNS else 1


def _png_exif(data: bytes) -> dict[str, bytes]:
    at = 8
    while at + _PNG_CHUNK.size <= len(data):
        length, kind = _PNG_CHUNK.unpack_from(data, at)
        at += _PNG_CHUNK.size
        if kind == b"eXIf":
            return {"exif": data[at : at + length]}
        at += length + 4
    return {}


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise RequestError(f"its mode {image.mode} does not say which value is white. Convert it to RGB.")
    image.load()
    if image.mode.startswith("I;16"):
        # Pillow's own conversion would clip all values from 255 up to white.
        values = np.asarray(image)
        grey = (values >> 8).astype(np.uint8)
        grey[values == image.info.get("transparency", -1)] = 255
        return Image.fromarray(grey).convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white, front = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    white.paste(front, mask=front)
    return white
