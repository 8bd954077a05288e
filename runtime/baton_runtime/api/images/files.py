"""Decoding of image files. Sizes in bytes and in pixels are checked before anything is decoded."""

import binascii
import io
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from urllib.parse import unquote

from PIL import Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from baton_runtime.api.cancellation import stop_if_abandoned
from baton_runtime.api.errors import ApiError, invalid
from baton_runtime.api.images.orientation import transpose_of, without_tags

FORMATS = ("PNG", "JPEG", "WEBP")
MAX_IMAGES = 32
MAX_FILE_BYTES = 10 << 20
MAX_PIXELS = 36_000_000
# Pillow keeps a pixel in 4 bytes, and `decode` has an image twice at most.
MAX_DECODING_BYTES = 8 * MAX_PIXELS
MAX_ASPECT = 200
MAX_SCANS = 64  # of a JPEG. Each is a pass over all of its pixels, and encoders write about 10.
STRIP_PIXELS = 1 << 18
SLICE_CHARACTERS = 256 << 10  # other threads get the interpreter between these
_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]([\x01-\x04])")  # with its number of components

PngImagePlugin.MAX_TEXT_MEMORY = 4 << 20  # unpacked; its own 64 MiB fit in a file of 64 KiB


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def check_image_count(count: int, param: str) -> None:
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
            stop_if_abandoned()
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
    except ValueError:
        raise invalid(param, f"`{param}` is not valid base64", "invalid_image") from None
    return b"".join(parts)


def measure(file: bytes, param: str) -> tuple[int, int]:
    """The width and height in its header. EXIF may yet swap them."""
    return inspect(file, param)[0]


def inspect(file: bytes, param: str) -> tuple[tuple[int, int], int]:
    """Its width and height, and the bytes of memory that `decode` needs for it."""
    with _opened(file, param) as image:
        (width, height), each = image.size, _bytes_per_pixel(image, file, param)
    if width * height > MAX_PIXELS:
        raise _too_many_pixels(param)
    if width * height * each > MAX_DECODING_BYTES:
        kind = "WebP image" if image.format == "WEBP" else "progressive JPEG of its kind"
        fact = f"`{param}` has more than the {MAX_DECODING_BYTES // each:,.0f} pixels that a {kind} may have"
        raise invalid(param, f"{fact}; scale it down", "image_too_large")
    if max(width, height) > MAX_ASPECT * min(width, height):
        fact = f"`{param}` is {width} by {height} pixels"
        raise invalid(param, f"{fact}, and one side may be {MAX_ASPECT} times the other", "invalid_image")
    return (width, height), int(width * height * each)


def _bytes_per_pixel(image: Image.Image, file: bytes, param: str) -> float:
    if image.format == "WEBP":
        return 16  # libwebp has two canvases, and Pillow copies the frame twice
    if not isinstance(image, JpegImagePlugin.JpegImageFile):
        return 8
    scans = _SCAN.findall(file)
    if len(scans) > MAX_SCANS:
        raise invalid(param, f"`{param}` is a JPEG of more than {MAX_SCANS} scans", "invalid_image")
    copies = 1 if image.mode == "RGB" and transpose_of(image) is None else 2
    if not image.info.get("progressive") and all(scan[0] == image.layers for scan in scans):
        return 4 * copies
    # libjpeg then keeps every coefficient, in 2 bytes, until the last scan.
    samples = [across * down for _, across, down, _ in image.layer]
    return max(4 * copies, 4 + 2 * sum(samples) / max(samples))


def decode(file: bytes, param: str) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent. Of an animation, the first frame."""
    with _opened(file, param) as image:
        image.load()
        transpose = transpose_of(image)
        if image.mode != "RGB" or image.has_transparency_data or image.format == "WEBP":
            with closing(image):  # a WebP image would keep its decoder's canvases
                image = _in_rgb(image)
        return image if transpose is None else image.transpose(transpose)


def _in_rgb(image: Image.Image) -> Image.Image:
    """Strip by strip, since each step makes a copy."""
    whole, rows = Image.new("RGB", image.size, None), max(STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):
        stop_if_abandoned()
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        if strip.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip to white
            strip = strip.point(lambda value: value / 257).convert("L")
            strip.info.pop("transparency", None)
        if strip.has_transparency_data:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        whole.paste(strip.convert("RGB"), (0, top))
    return whole


def _too_many_pixels(param: str) -> ApiError:
    return invalid(param, f"`{param}` has more than {MAX_PIXELS:,} pixels; scale it down", "image_too_large")


class _CancellableFile(io.BytesIO):
    """Pillow decodes a PNG or a JPEG as it reads it, so this is where it can be stopped."""

    def read(self, size: int | None = -1) -> bytes:
        stop_if_abandoned()
        return super().read(size)


@contextmanager
def _opened(file: bytes, param: str) -> Iterator[Image.Image]:
    try:
        yield Image.open(_CancellableFile(without_tags(file)), formats=FORMATS)
    except ApiError:
        raise
    except UnidentifiedImageError:
        message = f"`{param}` is no PNG, JPEG or WebP image, or its header is damaged"
        raise invalid(param, message, "invalid_image") from None
    except Image.DecompressionBombError:
        raise _too_many_pixels(param) from None
    except Exception:  # Pillow's readers have no common error
        message = f"`{param}` is a broken image: it is cut off or damaged, or has too much metadata"
        raise invalid(param, message, "invalid_image") from None
