"""Checks an image, and gives the engines a file that shows what its user sees.

llama.cpp's own reader takes a cut JPEG for a whole one, ignores a photo's orientation, shows the
colour that lies under transparent pixels, and knows no WebP. So Pillow decodes each image first.
Where the two would agree, the file is passed on as it came. Any other becomes a PNG.
"""

import base64
import binascii
import hashlib
import io
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from scorer.errors import InputError
from scorer.work import Image

if TYPE_CHECKING:  # Pillow is imported with the first image
    from PIL.Image import Image as Picture

MOST_PIXELS = 2**26  # a phone's photo of 50 megapixels fits
_MOST_ELONGATION = 200  # a projector scales a thinner image to no pixels, or to countless tiles
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_PASSED_ON = ("PNG", "JPEG", "MPO")  # an MPO is a camera's JPEG with a preview after it
_ORIENTATION = 0x0112  # EXIF's tag


def of_url(url: str, most_pixels: int = MOST_PIXELS, as_sent: bool = False) -> Image:
    header, _, encoded = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise _refusal(
            "an image must be a data URL, such as data:image/png;base64,iVBOR...; scoreproxy "
            "fetches no address, and reads no path from a URL"
        )
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except (binascii.Error, ValueError):
        raise _refusal("an image's data URL is not valid base64") from None
    return of_bytes(data, most_pixels, as_sent)


def of_path(path: Path) -> Image:
    try:
        return of_bytes(path.read_bytes())
    except InputError as error:
        raise _refusal(f"{path}: {error}") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise _refusal(f"cannot read the image {str(path)[:200]}: {cause}") from None


def of_bytes(data: bytes, most_pixels: int = MOST_PIXELS, as_sent: bool = False) -> Image:
    """With `as_sent` the file is only checked, since llama-server has already read it."""
    from PIL import Image as pillow
    from PIL import UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
            picture = pillow.open(io.BytesIO(data), formats=_FORMATS)
        _check_size(picture, most_pixels)  # only the header has been read
        if picture.format != "MPO" and getattr(picture, "is_animated", False):
            raise _refusal("this image has several frames, and video cannot be scored")
        picture.load()
        return _named(data) if as_sent or _reads_alike(picture) else of_picture(picture)
    except InputError:
        raise
    except pillow.DecompressionBombError:
        raise _refusal(f"an image has more pixels than the limit of {most_pixels}") from None
    except UnidentifiedImageError:
        kinds = ", ".join(_FORMATS)
        raise _refusal(f"an image is damaged, or is of none of the formats {kinds}") from None
    except Exception as error:  # each of Pillow's readers raises kinds of its own
        raise _refusal(f"an image is damaged: {error}") from None


def of_picture(picture: "Picture") -> Image:
    """Upright, and on white where it is transparent."""
    from PIL import Image as pillow
    from PIL import ImageOps

    _check_size(picture, MOST_PIXELS)
    if picture.mode in ("I", "F"):
        raise _refusal("an image of 32 bits a channel has no known white; convert it to RGB")
    try:
        picture = ImageOps.exif_transpose(picture)
    except OSError as error:  # a picture that was opened from a file is decoded only now
        raise _refusal(f"an image is damaged: {error}") from None
    if picture.mode.startswith("I;16"):  # Pillow would clip its values to 255
        picture = picture.convert("I").point(lambda value: value / 256)
    if picture.has_transparency_data:
        white = pillow.new("RGBA", picture.size, "white")
        picture = pillow.alpha_composite(white, picture.convert("RGBA"))
    picture.convert("RGB").save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    return _named(file.getvalue())


def _reads_alike(picture: "Picture") -> bool:
    is_plain = picture.mode in ("RGB", "L", "P") and not picture.has_transparency_data
    return is_plain and picture.format in _PASSED_ON and picture.getexif().get(_ORIENTATION, 1) == 1


def _check_size(picture: "Picture", most_pixels: int) -> None:
    width, height = picture.size
    if width * height > most_pixels:
        reason = f"an image of {width} x {height} has more pixels than the limit of {most_pixels}"
        raise _refusal(f"{reason}; scale it down")
    if not 0 < max(width, height) <= _MOST_ELONGATION * min(width, height):
        reason = f"one side may be at most {_MOST_ELONGATION} times as long as the other"
        raise _refusal(f"an image of {width} x {height} is too thin: {reason}")


def _named(data: bytes) -> Image:
    return Image(data, hashlib.sha256(data).hexdigest())


def _refusal(reason: str) -> InputError:
    return InputError(reason, "messages")
