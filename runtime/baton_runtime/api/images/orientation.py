"""The EXIF orientation of an image.

Pillow reads every EXIF tag, and warns of each that is damaged: a file of 60 KB can write 10,000 lines to the
log. So it never gets to see any, and the one tag that matters is read here.
"""

import re
import struct
from contextlib import suppress

from PIL import ExifTags, Image

UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_EXIF = b"Exif\0\0"
_HIDDEN = b"~xif\0\0"
_TAGGED_SEGMENT = re.compile(rb"\xff(?:\xe1..(?=Exif\0\0)|\xe2..(?=MPF\0))", re.DOTALL)
_INTEGERS = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}  # by TIFF type


def without_tags(file: bytes) -> bytes:
    """Pillow reads a JPEG's tags as it opens the file, unless their segments have another signature."""
    if not file.startswith(b"\xff\xd8"):
        return file
    hidden = bytearray(file)
    for segment in _TAGGED_SEGMENT.finditer(file):
        hidden[segment.end()] = _HIDDEN[0]
    return bytes(hidden)


def transpose_of(image: Image.Image) -> Image.Transpose | None:
    """What makes it upright. A PNG must be loaded first, since its EXIF may follow the pixels."""
    exif, as_text = image.info.pop("exif", b""), image.info.pop("Raw profile type exif", "")
    with suppress(Exception):  # damaged metadata spoils no pixels
        hidden = (
            data[len(_HIDDEN) :] for _, data in getattr(image, "applist", ()) if data.startswith(_HIDDEN)
        )
        tiff = next(hidden, exif) or bytes.fromhex("".join(as_text.split("\n", 3)[3:]))
        # All that Pillow can still find is XMP.
        return UPRIGHT.get(_orientation(tiff) or image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _orientation(tiff: bytes) -> int | None:
    if not (tiff := tiff.removeprefix(_EXIF).removeprefix(_EXIF)):
        return None
    order = {b"II": "<", b"MM": ">"}[tiff[:2]]
    (first,) = struct.unpack_from(order + "I", tiff, 4)
    (count,) = struct.unpack_from(order + "H", tiff, first)
    for position in range(first + 2, first + 2 + 12 * count, 12):
        tag, kind = struct.unpack_from(order + "HH", tiff, position)
        if tag == ExifTags.Base.Orientation:
            return int(struct.unpack_from(order + _INTEGERS[kind], tiff, position + 8)[0])
    return None
