"""`decode_image`, through `Pipeline`."""

import io
import random
import re
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from headrace.pipeline import Pipeline, RequestError

END = b"\xff\xd9"
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((64, 48))
GREY = PHOTO.convert("L")
TURNED = Image.Exif()
TURNED[0x0112] = 3


@pytest.fixture
def decoder(write_service):
    def load(config):
        node = f"only: {{op: decode_image, reads: request, config: {{{config}}}}}"
        text = f"workflows: {{main: {{inputs: {{image: bytes}}, nodes: {{{node}}}, outputs: {{y: only.y}}}}}}"
        return Pipeline.from_file(write_service(text), "main")

    return load


@pytest.fixture
def decode(decoder):
    """Gives a file's pixels at the size of `PHOTO`, or its error as text."""

    def one(content):
        try:
            return run({"image": [content]})["y"][0]
        except RequestError as error:
            return str(error)

    with decoder("resize: [48, 64], max_pixels: 10000") as run:
        yield one


def saved(image, form="PNG", **options):
    image.save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


def test_every_kind_of_image_comes_out_as_upright_rgb(decoder):
    pixels = np.zeros((32, 32, 3), np.uint8)
    pixels[:16, :16], pixels[16:] = (255, 0, 0), (0, 0, 255)
    rgb, turned, grey = Image.fromarray(pixels), Image.Exif(), np.full((32, 32, 3), 128)
    turned[0x0112] = 6
    clear = rgb.convert("RGBA")
    clear.paste((9, 9, 9, 0), (0, 16, 32, 32))
    on_white = np.concatenate([pixels[:16], np.full((16, 32, 3), 255)])
    cases = [
        (saved(rgb), pixels),
        (saved(rgb, "WEBP", lossless=True), pixels),
        (saved(rgb.convert("CMYK"), "JPEG", quality=100), pixels),
        (saved(rgb.rotate(90), "JPEG", exif=turned, quality=100, subsampling=0), pixels),
        (saved(rgb, "JPEG", exif=b"Exif\0\0damaged", quality=100, subsampling=0), pixels),
        (saved(rgb.convert("P")), pixels),
        (saved(clear), on_white),
        (saved(clear.quantize()), on_white),
        (saved(Image.new("L", (32, 32), 128)), grey),
        (saved(Image.new("I;16", (32, 32), 128 << 8)), grey),
        (saved(Image.new("L", (1, 3_000_000), 128)), grey),
    ]
    with decoder("crop: 32") as run:
        made = run({"image": [content for content, _ in cases]})["y"]
    for number, (got, (_, want)) in enumerate(zip(made, cases, strict=True)):
        assert np.abs(got.astype(int) - want).max() <= 3, number


@pytest.mark.parametrize(
    ("config", "size", "box"),
    [
        ("resize: 40, crop: 30", (60, 40), (15, 5, 45, 35)),
        ("resize: [20, 50]", (50, 20), None),
        ("crop: [10, 30]", (30, 20), (0, 5, 30, 15)),
    ],
)
def test_resizing_and_cropping_in_one_pass_equals_doing_them_in_turn(decoder, config, size, box):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(100, 150, 3), dtype=np.uint8))
    with decoder(config) as run:
        (made,) = run({"image": [saved(image)]})["y"]
    assert np.abs(made.astype(int) - image.resize(size, Image.Resampling.BILINEAR).crop(box)).max() <= 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "bad_request.*not a JPEG, PNG, WebP, GIF, AVIF, TIFF or BMP"),
        (saved(Image.new("RGB", (4, 4)), "PPM"), "bad_request.*not a JPEG"),
        (saved(Image.effect_noise((30, 30), 50), "JPEG")[:-200], "bad_request.*damaged"),
        (saved(Image.new("1", (40, 40))), "too_large.*max_pixels"),
    ],
    ids=["empty", "PPM", "cut short", "too large"],
)
def test_a_bad_image_fails_its_row(decoder, content, message):
    with (
        decoder("crop: 2, max_pixels: 1000") as run,
        pytest.raises(RequestError, match=message) as raised,
    ):
        run({"image": [saved(Image.new("RGB", (4, 4))), content]})
    assert raised.value.row == 1


def by_pillow(content):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB"))


def refused(result, message="bad_request"):
    return isinstance(result, str) and re.search(message, result)


def tiff(samples, tags):
    """One strip of 64 by 48 after its directory, where Pillow's own compressed files have the directory last."""
    tags = {256: 64, 257: 48, 258: 8, 259: 1, 262: 1, 278: 48, 279: len(samples)} | tags
    tags[273] = 14 + 12 * (len(tags) + 1)
    entries = [
        struct.pack("<HHII", tag, *(value if isinstance(value, tuple) else (4, 1, value)))
        for tag, value in sorted(tags.items())
    ]
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(entries) + bytes(4) + samples


def with_segment(content, marker, body):
    return content[:2] + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + content[2:]


def with_chunk(content, kind, body, at=33, crc=None, length=None):
    chunk = struct.pack(">I", length or len(body)) + kind + body + struct.pack(">I", crc or zlib.crc32(kind + body))
    return content[:at] + chunk + content[at:]


def two_frames(form):
    return saved(PHOTO, form, save_all=True, append_images=[ImageOps.invert(PHOTO)])


FILES = {
    "JPEG": saved(PHOTO, "JPEG", exif=TURNED),
    "JPEG, grey": saved(GREY, "JPEG", optimize=True),
    "JPEG, CMYK": saved(PHOTO.convert("CMYK"), "JPEG"),
    "JPEG, restarts": saved(PHOTO, "JPEG", restart_marker_blocks=1),
    "JPEG, progressive": saved(PHOTO, "JPEG", progressive=True),
    "JPEG, progressive, restarts": saved(PHOTO, "JPEG", progressive=True, restart_marker_blocks=5),
    "JPEG, flat grey": saved(Image.new("RGB", (64, 48), (128, 128, 128)), "JPEG"),
    "JPEG, frames": two_frames("MPO"),
    "PNG": saved(PHOTO, exif=TURNED),
    "PNG, frames": two_frames("PNG"),
    "WebP": saved(PHOTO, "WEBP", xmp=b"<x/>" * 20),
    "WebP, lossless": saved(PHOTO, "WEBP", lossless=True),
    "WebP, frames": two_frames("WEBP"),
    "GIF": saved(PHOTO, "GIF"),
    "GIF, frames": two_frames("GIF"),
    "AVIF": saved(PHOTO, "AVIF", exif=TURNED.tobytes()),
    "AVIF, frames": two_frames("AVIF"),
    "BMP": saved(PHOTO, "BMP"),
    "BMP, 1-bit": saved(PHOTO.convert("1"), "BMP"),
    "TIFF": saved(PHOTO, "TIFF"),
    "TIFF, frames": two_frames("TIFF"),
    "TIFF, predictor": saved(PHOTO, "TIFF", compression="tiff_lzw", tiffinfo={317: 2, 274: 3}),
    "TIFF, JPEG": saved(PHOTO, "TIFF", compression="jpeg"),
    "TIFF, fax": saved(PHOTO.convert("1"), "TIFF", compression="group4"),
    "TIFF, directory first": tiff(saved(GREY, "JPEG"), {259: 7}),
}
JPEG, PNG = FILES["JPEG"], FILES["PNG"]
JPEGS = [name for name in FILES if name.startswith("JPEG") and "frames" not in name]


@pytest.mark.parametrize("name", FILES)
def test_a_whole_file_gives_its_first_frame_whatever_follows_it(decode, name):
    for junk in (b"", bytes(50), random.Random(0).randbytes(500)):
        assert np.array_equal(decode(FILES[name] + junk), by_pillow(FILES[name]))


@pytest.mark.parametrize("name", FILES)
def test_a_cut_file_is_refused_or_has_all_its_pixels(decode, name):
    content, whole = FILES[name], by_pillow(FILES[name])
    cuts = {*random.Random(0).sample(range(len(content)), 40), *range(len(content) - 40, len(content))}
    if name in JPEGS:
        cuts |= {found.start() + past for found in re.finditer(rb"\xff[\xc4\xd0-\xda]", content) for past in (0, 1, 2)}
    results = {cut: decode(content[:cut]) for cut in cuts}
    assert [cut for cut, got in results.items() if not refused(got) and not np.array_equal(got, whole)] == []
    assert any(map(refused, results.values())) and not ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize("name", JPEGS)
@pytest.mark.parametrize("ending", [b"", b"\xff", bytes(9), b"\xff\x02junk"])
def test_a_jpeg_needs_no_end_marker(decode, name, ending):
    assert np.array_equal(decode(FILES[name][:-2] + ending), by_pillow(FILES[name]))


@pytest.mark.parametrize("name", [name for name in JPEGS if "flat" not in name])
def test_an_end_marker_does_not_hide_a_cut(decode, name):
    content = FILES[name]
    last = content.rindex(b"\xff\xda") + 1 if "progressive" in name else len(content) - 200
    markers = [found.start() for found in re.finditer(rb"\xff[\xc4\xd0-\xda]", content[: last + 1])]
    for cut in random.Random(0).sample(range(last), 40) + markers:
        assert refused(decode(content[:cut] + END)), cut


ODD = {
    "short ICC": ("JPEG", with_segment(JPEG, 0xE2, b"ICC_PROFILE\0")),
    "short JFIF": ("JPEG", with_segment(JPEG, 0xE0, b"JFIF")),
    "short Adobe": ("JPEG", with_segment(JPEG, 0xEE, b"Adobe")),
    "short Photoshop": ("JPEG", with_segment(JPEG, 0xED, b"Photoshop 3.0\x008BIM\x04\x04")),
    "bad MPF": ("JPEG", with_segment(JPEG, 0xE2, b"MPF\0II*\0\xff\xff")),
    "bad XMP": ("JPEG", with_segment(JPEG, 0xE1, b"http://ns.adobe.com/xap/1.0/\0\xfe<")),
    "stray thumbnail": ("JPEG", JPEG[:20] + saved(PHOTO.resize((8, 8)), "JPEG") + JPEG[20:]),
    "no IEND": ("PNG", PNG[:-12]),
    "bad CRC": ("PNG", with_chunk(PNG, b"tEXt", b"a\0b", crc=1)),
    "bad length": ("PNG", with_chunk(PNG, b"tEXt", b"a\0b", at=PNG.index(b"IDAT") - 4, length=1 << 30)),
    "oversized text": ("PNG", with_chunk(PNG, b"zTXt", b"a\0\0" + zlib.compress(bytes(1 << 21)))),
    "oversized ICC": ("PNG", with_chunk(PNG, b"iCCP", b"a\0\0" + zlib.compress(bytes(1 << 21)))),
    "short pHYs at the end": ("PNG", with_chunk(PNG, b"pHYs", b"a", at=-12)),
    "cut text": ("PNG", with_chunk(PNG, b"tEXt", b"a\0" + b"b" * 50, at=-12)[:-30]),
    "cut XMP": ("WebP", FILES["WebP"][:-30]),
    "cut second frame": ("WebP, frames", FILES["WebP, frames"][:-30]),
    "no trailer": ("GIF", FILES["GIF"][:-1]),
    "cut second page": ("TIFF, frames", FILES["TIFF, frames"][:-300]),
    "lost description": ("TIFF, directory first", tiff(saved(GREY, "JPEG"), {259: 7, 270: (2, 50, 1 << 20)})),
    "lost EXIF": ("TIFF, directory first", tiff(saved(GREY, "JPEG"), {259: 7, 34665: 1 << 20, 700: 5})),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_metadata_or_an_odd_ending_changes_no_pixel(decode, name):
    original, content = ODD[name]
    assert np.array_equal(decode(content), by_pillow(FILES[original]))


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_damaged_exif_is_ignored(decode, form):
    exif = Image.Exif()
    exif[0x010F] = "a camera"
    content = saved(PHOTO, form, exif=exif.tobytes())
    assert b"MM\0*" in content
    for damage in (b"??\0*\0\0\0\x08", b"MM\0*\x7f\0\0\0"):
        assert np.array_equal(decode(content.replace(b"MM\0*\0\0\0\x08", damage)), by_pillow(content))


def test_a_repaired_webp_keeps_its_orientation_and_transparency(decode):
    clear = PHOTO.convert("RGBA")
    clear.putalpha(GREY)
    content = saved(clear, "WEBP", exif=TURNED, xmp=b"<x/>" * 20)
    assert not refused(whole := decode(content)) and np.array_equal(decode(content[:-30]), whole)


@pytest.mark.parametrize(
    ("form", "options"), [("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"}), ("AVIF", {"quality": 100})]
)
def test_every_orientation_is_applied_once(decode, form, options):
    turns = ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_90", "TRANSVERSE", "ROTATE_270"]
    for orientation, turn in enumerate(turns, 2):
        (exif := Image.Exif())[0x0112] = orientation
        got = decode(saved(GREY.transpose(Image.Transpose[turn]), form, exif=exif, **options))
        assert np.abs(got.astype(int) - GREY.convert("RGB")).max() <= 2, orientation


def test_rarer_kinds_of_sample_come_out_right(decode):
    deep, grey, white = np.asarray(GREY).astype("<u2") * 257, GREY.convert("RGB"), Image.new("RGB", (64, 48), "white")
    cases = [
        (tiff(deep.tobytes(), {258: 16}), grey),
        (tiff((~deep).tobytes(), {258: 16, 262: 0}), grey),
        (saved(Image.frombytes("I;16B", (64, 48), deep.astype(">u2").tobytes()), "TIFF"), grey),
        (tiff(b"\x80\x08\x00" * 32 * 48, {258: 12}), 128),
        (saved(PHOTO.convert("CMYK"), "TIFF"), PHOTO),
        (tiff(b"\x80\0\0" * 64 * 48, {262: 8, 277: 3}), 119),
        (saved(Image.new("LA", (64, 48)), "TIFF"), white),
        (saved(Image.new("RGBA", (64, 48)), "AVIF"), white),
        (saved(Image.new("P", (64, 48)), "GIF", transparency=0), white),
    ]
    for number, (content, want) in enumerate(cases):
        assert np.abs(decode(content).astype(int) - want).max() <= 1, number


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({258: 32, 339: 3}, "32-bit floating-point"),
        ({258: 32}, "32-bit unsigned"),
        ({258: 16, 339: 2}, "16-bit signed"),
        ({339: 2}, "8-bit signed"),
        ({262: 6, 277: 3}, "subsampled YCbCr"),
        ({258: 16, 262: 2, 277: 3, 284: 2}, "uncompressed planes"),
        ({262: 8, 277: 3, 284: 2}, "LAB.*in separate planes"),
        ({259: 8, 277: 2, 284: 2, 338: 2}, "alpha, in separate planes"),
        ({258: 7}, "not supported: unknown pixel mode"),
        ({278: 8}, "cut short"),
    ],
)
def test_a_tiff_that_would_come_out_wrong_is_refused_with_the_cause(decode, tags, message):
    assert refused(decode(tiff(bytes(64 * 48 * 6), tags)), f"bad_request.*{message}")


def test_max_pixels_holds_before_decoding(decode, monkeypatch):
    files = [
        saved(Image.new("RGB", (101, 100)), form) for form in ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "TIFF", "BMP")
    ]
    files += [with_chunk(files[1], b"tEXt", b"a\0b", crc=1), tiff(b"a", {256: 60_000, 257: 60_000})]
    files += [tiff(b"a", {259: 8, 322: 16_384, 323: 16_384})]
    monkeypatch.delattr(Image.core, "new")
    for number, content in enumerate(files):
        assert refused(decode(content), "too_large.*max_pixels"), number


@pytest.mark.parametrize("name", FILES)
def test_scrambled_bytes_fail_only_their_row_and_print_nothing(decode, capfd, name):
    rng = random.Random(0)
    for _ in range(25):
        content = bytearray(FILES[name])
        for reach in (40, 300, len(content)):
            content[rng.randrange(reach)] = rng.randrange(256)
        result = decode(bytes(content))
        assert not isinstance(result, str) or refused(result, "bad_request|too_large")
    assert capfd.readouterr().err == ""


def test_pillows_warnings_and_logs_stay_off_stderr(write_service, tmp_path):
    (tmp_path / "a").write_bytes(saved(PHOTO, "JPEG", exif=b"Exif\0\0MM\0*\x7f\0\0\0"))
    (tmp_path / "b").write_bytes(tiff(b"a", {277: 99}))
    (tmp_path / "c").write_bytes(tiff(b"not deflate", {259: 8}))
    node = "only: {op: decode_image, reads: request, config: {crop: 2}}"
    service = write_service(
        f"workflows: {{main: {{inputs: {{image: bytes}}, nodes: {{{node}}}, outputs: {{y: only.y}}}}}}"
    )
    script = f"""
from headrace.pipeline import Pipeline
with Pipeline.from_file({str(service)!r}, "main") as run:
    try:
        run({{"image": [open({str(tmp_path)!r} + "/" + name, "rb").read() for name in "abc"]}})
    except Exception as error:
        print(error.row)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("1\n", "")


@pytest.mark.parametrize(("centering", "left"), [("round", 2), ("floor", 1)])
def test_a_crop_that_cannot_be_centred_goes_where_each_library_puts_it(write_service, centering, left):
    node = {"op": "decode_image", "reads": "request", "config": {"crop": 2, "centering": centering}}
    workflows = {"main": {"inputs": {"image": "bytes"}, "nodes": {"d": node}, "outputs": {"y": "d.y"}}}
    Image.fromarray(np.tile(np.arange(5, dtype=np.uint8), (2, 1))).save(file := io.BytesIO(), "PNG")
    with Pipeline.from_file(write_service("{}", workflows=workflows), "main") as run:
        assert run({"image": [file.getvalue()]})["y"][0, 0, :, 0].tolist() == [left, left + 1]
