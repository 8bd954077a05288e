"""Reading an image file. Its size in bytes and in pixels is checked before anything is decoded."""

import binascii
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from urllib.parse import unquote

from PIL import ExifTags, Image, UnidentifiedImageError

from baton_runtime.api.errors import ApiError, invalid

FORMATS = ("PNG", "JPEG", "WEBP")
MAX_IMAGES = 32
MAX_FILE_BYTES = 10 << 20
MAX_PIXELS = 36_000_000
MAX_ASPECT = 200
SLICE_CHARACTERS = 256 << 10  # other threads get the interpreter between these
UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def require_few(count: int, param: str) -> None:
    if count > MAX_IMAGES:
        message = f"`{param}` has {count} images, and a request may have {MAX_IMAGES}"
        raise invalid(param, message, "too_many_images")


def too_large(param: str) -> ApiError:
    return invalid(param, f"`{param}` is a file of more than {MAX_FILE_BYTES >> 20} MiB", "image_too_large")


def read_url(url: str, param: str, fetched: Mapping[str, bytes]) -> bytes:
    """`fetched` has the files that the router got from the hosts that it may ask."""
    if url in fetched:
        return fetched[url]
    if not is_data_url(url):
        advice = "send the image as data:image/png;base64,... or have its host put in allowedImageHosts"
        message = f"`{param}` is no data URL, and this service fetches no images; {advice}"
        raise invalid(param, message, "image_url_not_allowed")
    comma = url.find(",", 0, 256)
    if comma < 0 or not url[:comma].lower().endswith(";base64"):
        raise invalid(param, f"`{param}` must begin like data:image/png;base64,", "invalid_image")
    parts, size, rest, start = [], 0, "", comma + 1
    try:
        while start < len(url):
            end = start + SLICE_CHARACTERS
            if (escape := url.find("%", end - 2, end)) >= 0:
                end = escape
            text = rest + "".join(unquote(url[start:end]).split())
            whole = len(text) // 4 * 4
            parts.append(binascii.a2b_base64(text[:whole], strict_mode=True))
            if (size := size + len(parts[-1])) > MAX_FILE_BYTES:
                raise too_large(param)
            rest, start = text[whole:], end
        parts.append(binascii.a2b_base64(rest + "=" * (-len(rest) % 4), strict_mode=True))
    except ValueError as error:
        raise invalid(param, f"`{param}` is not valid base64: {error}", "invalid_image") from None
    return b"".join(parts)


def measure(file: bytes, param: str) -> tuple[int, int]:
    """The width and height in its header. EXIF may yet swap them."""
    with _opened(file, param) as image:
        width, height = image.size
    if width * height > MAX_PIXELS:
        raise _too_many_pixels(param)
    if max(width, height) > MAX_ASPECT * min(width, height):
        fact = f"`{param}` is {width} by {height} pixels"
        raise invalid(param, f"{fact}, and one side may be {MAX_ASPECT} times the other", "invalid_image")
    return width, height


def decode(file: bytes, param: str) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent. Of an animation, the first frame."""
    with _opened(file, param) as opened:
        opened.load()
        image = _upright(opened)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip to white
            image = image.point(lambda value: value / 257).convert("L")
            image.info.pop("transparency", None)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes the EXIF back, which fails on any tag of the wrong type."""
    turn = None
    with suppress(Exception):  # damaged metadata spoils no pixels
        turn = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image.copy() if turn is None else image.transpose(turn)


def _too_many_pixels(param: str) -> ApiError:
    return invalid(param, f"`{param}` has more than {MAX_PIXELS:,} pixels; scale it down", "image_too_large")


@contextmanager
def _opened(file: bytes, param: str) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(file), formats=FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        message = f"`{param}` is no PNG, JPEG or WebP image, or its header is damaged"
        raise invalid(param, message, "invalid_image") from None
    except Image.DecompressionBombError:
        raise _too_many_pixels(param) from None
    except Exception as error:  # Pillow's readers have no common error
        raise invalid(param, f"`{param}` is a broken image: {str(error)[:200]}", "invalid_image") from None
