"""What Pillow gets wrong at the edges of each format: it refuses some whole images, and fills in some cut ones."""

import io
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image
from PIL import TiffImagePlugin as tiff
from PIL.PngImagePlugin import PngStream

Load = Callable[[bytes], Image.Image]

_CUT = "it is cut short"

# A frame, a table, a scan, metadata, or the start or end. Restart markers count as part of their scan.
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xc7\xc9-\xcf\xd8-\xdb\xdd\xe0-\xef\xfe]")
_JPEG_END = b"\xff\xd9"
_JPEG_ORIENTATION = {"exif": b"Exif\0\0", "xmp": b"http://ns.adobe.com/xap/1.0/\0"}
# Neither holds a marker. Where only a few bits are missing, they differ from each other and from libjpeg's zeros.
_JPEG_NOISES = (bytes(number * 151 % 255 for number in range(1, 1024)), b"\xff\0" * 256)

_PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_PNG_ORIENTATION = re.compile(rb"eXIf|(?:tE|zT|iT)Xt(?:Raw profile type exif|XML:com\.adobe\.xmp)")

# The tags that say where the samples are and what they mean.
_TIFF_PIXELS = {256, 257, 258, 259, 262, 266, 273, 274, 277, 278, 279, 284, 292, 293, 317, 320, 322, 323, 324, 325}
_TIFF_PIXELS |= {338, 339, 347, *range(512, 522), *range(529, 533)}


def jpeg(content: bytes, load: Load) -> Image.Image:
    parts, scan_start, info = _jpeg_parts(content)
    head, scan = b"".join(parts), _last_scan(content, scan_start)
    image = load(head + scan + _JPEG_END)
    _check_last_scan(head, scan, image, load)
    image.info.update(info.items())
    return image


def check_jpeg(content: bytes, image: Image.Image, load: Load) -> None:
    """At an early end marker, libjpeg leaves the remaining scans out or the remaining blocks grey, with no error."""
    if image.info.get("progressive"):
        _jpeg_parts(content)
    elif set(np.ravel(image.getpixel((-1, -1)) or 0).tolist()) <= {127, 128}:
        parts, scan_start, _ = _jpeg_parts(content)
        # Arithmetic coding leaves out a scan's last zeros, so noise would change a whole image too.
        if not any(part.startswith(b"\xff\xc9") for part in parts):
            _check_last_scan(b"".join(parts), _last_scan(content, scan_start), image, load)


def _jpeg_parts(content: bytes) -> tuple[list[bytes], int, dict[str, bytes]]:
    """The segments before the data of the scan that completes the image, where that data starts, and the metadata."""
    parts, at, scanned, progressive = [content[:2]], 2, False, False
    info: dict[str, bytes] = {}
    # For each component, a bit for each of its 64 coefficients.
    missing: dict[int, int] = {}
    while found := _JPEG_MARKER.search(content, at):
        start, marker = found.start(), found[0][1]
        if parts[-1].startswith(b"\xff\xda"):
            parts.append(content[at:start])
        if marker in (0xD8, 0xD9):
            # Before the first scan, it is a thumbnail's, in metadata that understates its length.
            at = content.find(_JPEG_END, start) + 2
            if scanned or at < 2:
                break
            continue
        at = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        if at > len(content):
            break
        body = content[start + 4 : at]
        if marker >= 0xE0:
            info = {name: body[len(key) :] for name, key in _JPEG_ORIENTATION.items() if body.startswith(key)} | info
            # These two name the colour space.
            if len(body) < 12 or not body.startswith((b"JFIF\0", b"Adobe")):
                continue
        parts.append(content[start:at])
        if marker < 0xD0 and marker not in (0xC4, 0xCC):
            progressive = marker % 4 == 2
            missing = dict.fromkeys(body[6::3], (1 << 64) - 1)
        elif marker == 0xDA:
            scanned = True
            first, last, bits = body[-3:] if progressive else (0, 63, 0)
            # A coefficient is whole once a scan has brought its lowest bit.
            if bits % 16 == 0:
                for component in body[1:-3:2]:
                    missing[component] = missing.get(component, 0) & ~((2 << last) - (1 << first))
            if not any(missing.values()):
                return parts, at, info
    raise EOFError(_CUT)


def _last_scan(content: bytes, start: int) -> bytes:
    end = re.compile(rb"\xff(?![\0\xd0-\xd7\xff])").search(content, start)
    return content[start : end.start() if end else None].rstrip(b"\xff")


def _check_last_scan(head: bytes, scan: bytes, image: Image.Image, load: Load) -> None:
    """libjpeg skips noise that follows a whole scan, and makes pixels of noise that follows a cut one."""
    # After a whole restart interval, it reads on only from the next marker in their cycle.
    restart = bytes([0xFF, 0xD0 + len(re.findall(rb"\xff[\xd0-\xd7]", scan)) % 8])
    pixels = image.tobytes()
    for noise in _JPEG_NOISES:
        if load(head + scan + noise + restart + noise + _JPEG_END).tobytes() != pixels:
            raise EOFError(_CUT)


def png(content: bytes, load: Load) -> Image.Image:
    parts, at = [content[:8]], 8
    metadata: dict[bytes, bytes] = {}
    while at + 8 <= len(content) and (kind := content[at + 4 : at + 8]) != b"IEND":
        end = at + 12 + int.from_bytes(content[at : at + 4])
        if kind in _PNG_PIXELS:
            parts.append(content[at:end])
        elif not content[end + 4 : end + 8].isalpha():
            # Its length may be what is damaged.
            following = re.compile(b"|".join(_PNG_PIXELS)).search(content, at + 12)
            end = following.start() - 4 if following else end
        if found := _PNG_ORIENTATION.match(content, at + 4):
            metadata[found[0]] = content[at + 8 : end - 4]
        at = end
    image = load(b"".join(parts))
    for key, body in metadata.items():
        with suppress(Exception):
            (stream := PngStream(io.BytesIO(body))).call(key[:4], 0, len(body))
            image.info.update(stream.im_info)
    return image


def webp(content: bytes, load: Load) -> Image.Image:
    parts, at, whole = [b"WEBP"], 12, False
    info: dict[Any, bytes] = {}
    while at + 8 <= len(content):
        kind, size = struct.unpack_from("<4sI", content, at)
        body = content[at + 8 : at + 8 + size]
        if kind in (b"EXIF", b"XMP "):
            info[kind.decode().strip().lower()] = body
        elif kind in (b"VP8X", b"ANIM", b"ALPH", b"VP8 ", b"VP8L", b"ANMF") and len(body) == size and not whole:
            parts += [content[at : at + 8], body, bytes(size % 2)]
            whole = kind in (b"VP8 ", b"VP8L", b"ANMF")
        at += 8 + size + size % 2
    if not whole:
        raise EOFError(_CUT)
    image = load(b"".join([b"RIFF", struct.pack("<I", sum(map(len, parts))), *parts]))
    image.info.update(info)
    return image


def bare_avif(content: bytes) -> bytes:
    """Gives the EXIF and XMP items a type that libavif skips. The orientation is stored apart from them."""
    return re.sub(rb"(?s)(infe\x02.{7})(?:Exif|mime)", rb"\1skip", content)


def bare_tiff(content: bytes) -> bytes:
    """Pillow drops every tag after one that it can't read, so the first page keeps only those that its pixels need."""
    order, big = "<" if content.startswith(b"II") else ">", b"+" in content[2:4]
    if big and order == ">":
        raise NotImplementedError("it is a big-endian BigTIFF")
    header = content[: 16 if big else 8]
    count, entry = (struct.Struct(order + layout) for layout in (("Q", "HHQ8s") if big else ("H", "HHI4s")))
    tags = tiff.ImageFileDirectory_v2(header)
    start = tags.next + count.size
    if start > len(content) or (end := start + count.unpack_from(content, tags.next)[0] * entry.size) > len(content):
        raise EOFError(_CUT)
    kept = [fields for fields in entry.iter_unpack(content[start:end]) if fields[0] in _TIFF_PIXELS and fields[2]]
    # The zeros say that no page follows.
    directory = count.pack(len(kept)) + b"".join(entry.pack(*fields) for fields in kept) + bytes(len(header) // 2)
    file = io.BytesIO(content)
    file.seek(tags.next)
    file.write(directory)
    file.seek(tags.next)
    tags.load(file)
    if any(fields[0] not in tags for fields in kept):
        raise EOFError("the tags that describe its pixels are cut short")
    _check_tiff_samples(tags)
    return file.getvalue()


def _check_tiff_samples(tags: tiff.ImageFileDirectory_v2) -> None:
    bits, colours = tags.get(tiff.BITSPERSAMPLE, (1,)), tags.get(tiff.PHOTOMETRIC_INTERPRETATION, 0)
    kind = {1: "unsigned", 2: "signed", 3: "floating-point"}.get(tags.get(tiff.SAMPLEFORMAT, (1,))[0], "untyped")
    if kind != "unsigned" or max(bits) > 16:
        raise NotImplementedError(f"its {max(bits)}-bit {kind} samples have no fixed black and white")
    planar = tags.get(tiff.PLANAR_CONFIGURATION) == 2
    if planar and (colours == 8 or tags.get(tiff.SAMPLESPERPIXEL) == 2):
        raise NotImplementedError("it has LAB, or one colour and alpha, in separate planes")
    # Pillow reads these without libtiff, and takes them for plain 8-bit samples.
    if tags.get(tiff.COMPRESSION, 1) == 1:
        if colours == 6 and tags.get(tiff.YCBCRSUBSAMPLING) != (1, 1):
            raise NotImplementedError("it is uncompressed, subsampled YCbCr")
        if planar and (set(bits) != {8} or colours not in (1, 2, 3, 5)):
            raise NotImplementedError("it has uncompressed planes other than 8-bit grey, RGB or CMYK")


def check_tiff_strips(image: tiff.TiffImageFile, size: int) -> None:
    """Pillow leaves a strip black if it isn't listed, and libtiff fills in some that are cut."""
    tags = image.tag_v2
    if image.use_load_libtiff:
        starts = tags.get(tiff.STRIPOFFSETS) or tags.get(tiff.TILEOFFSETS, ())
        lengths = tags.get(tiff.STRIPBYTECOUNTS) or tags.get(tiff.TILEBYTECOUNTS, ())
        whole = all(start + length <= size for start, length in zip(starts, lengths, strict=False))
    else:
        planes = len(image.getbands()) if tags.get(tiff.PLANAR_CONFIGURATION) == 2 else 1
        boxes = [tile.extents for tile in image.tile if tile.extents]
        whole = sum((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in boxes) >= image.width * image.height * planes
    if not whole:
        raise EOFError(_CUT)
