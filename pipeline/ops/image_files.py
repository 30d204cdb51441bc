"""From an image's file to upright RGB. A file is read if all its pixels are there, whatever else it lacks."""

import ctypes
import io
import logging
import re
import warnings
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps, _imaging
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, TILELENGTH, TILEWIDTH, TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from headrace.pipeline.ops import image_repairs as repairs
from headrace.schemas.errors import Code

# `Image.open` would hide why a reader refused a file.
_READERS: dict[bytes, type[ImageFile]] = {
    rb"\xff\xd8\xff": JpegImageFile,
    rb"\x89PNG": PngImageFile,
    rb"RIFF....WEBP": WebPImageFile,
    rb"GIF8[79]a": GifImageFile,
    rb"....ftyp(avif|avis|mif1|msf1)": AvifImageFile,
    rb"II[*+]\0|MM\0[*+]": TiffImageFile,
    rb"BM": BmpImageFile,
}
# Only its wording tells Pillow's error for a rare kind of file from that for a damaged one.
_UNSUPPORTED = re.compile("Unsupported|unknown (pixel|raw) mode|cannot handle")


class ImageError(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


def silence_pillow() -> None:
    """A row's error says what is wrong with its file. These libraries can only be quieted for the whole process."""
    warnings.filterwarnings("ignore", module=r"PIL\.")
    logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)
    # Looking the symbol up through Pillow finds the copy of libtiff that it is linked to.
    with suppress(AttributeError, OSError):
        ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)


def read_rgb(content: bytes, max_pixels: int) -> Image.Image:
    reader = next((reader for start, reader in _READERS.items() if re.match(start, content, re.DOTALL)), None)
    if reader is None:
        raise ImageError("bad_request", "not a JPEG, PNG, WebP, GIF, AVIF, TIFF or BMP image")
    try:
        image = _decode(reader, content, max_pixels)
        # A viewer shows a photo whose EXIF is damaged, so that is no reason to refuse it.
        with suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)
    except Image.DecompressionBombError:
        raise ImageError("too_large", f"the image has more than max_pixels, {max_pixels:,}") from None
    # Pillow's readers raise errors of almost every type on a bad file.
    except Exception as error:
        cause = str(error) or type(error).__name__
        unsupported = isinstance(error, NotImplementedError) or _UNSUPPORTED.match(cause)
        verdict = "not supported" if unsupported else "damaged"
        raise ImageError("bad_request", f"the {reader.format} image is {verdict}: {cause}") from error


def _decode(reader: type[ImageFile], content: bytes, max_pixels: int) -> Image.Image:
    def load(file: bytes) -> Image.Image:
        image = reader(io.BytesIO(file))
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        if isinstance(image, TiffImageFile):
            # libtiff decodes a whole tile, however little of it the image covers. Writers use up to 1,024 a side.
            if int(image.tag_v2.get(TILEWIDTH, 0)) * int(image.tag_v2.get(TILELENGTH, 0)) > max(max_pixels, 1024**2):
                raise Image.DecompressionBombError
            repairs.check_tiff_strips(image, len(file))
        image.load()
        return image

    # Bad metadata in these two can change the pixels with no error, so it is never shown to Pillow.
    if reader is TiffImageFile:
        return load(repairs.bare_tiff(content))
    if reader is AvifImageFile:
        return load(repairs.bare_avif(content))
    try:
        image = load(content)
    except Image.DecompressionBombError:
        raise
    except Exception:
        repair = {JpegImageFile: repairs.jpeg, PngImageFile: repairs.png, WebPImageFile: repairs.webp}.get(reader)
        if repair is None:
            raise
        return repair(content, load)
    if reader is JpegImageFile:
        repairs.check_jpeg(content, image, load)
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        deep = np.asarray(image)
        tags = image.tag_v2 if isinstance(image, TiffImageFile) else {BITSPERSAMPLE: (16,)}
        grey = deep >> (tags[BITSPERSAMPLE][0] - 8)
        # Zero is white here, which Pillow allows for only up to 8 bits.
        if tags.get(PHOTOMETRIC_INTERPRETATION) == 0:
            grey = 255 - grey
        image = Image.fromarray(np.where(deep == image.info.get("transparency"), 255, grey).astype(np.uint8))
    if image.mode == "La":
        image = image.convert("LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
