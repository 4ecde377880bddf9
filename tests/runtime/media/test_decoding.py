"""Pictures as people save them, and damaged ones."""

import base64
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from support.picture_files import data_url, noise, saved
from tank_runtime.errors import RequestError
from tank_runtime.media.decoding import decode, upright_size
from tank_runtime.media.reading import MOST_BYTES, read_data_url, read_file

UPRIGHT = noise(24, 15)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, depth, colour_type, rows, *chunks):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + pixels + chunk(b"IEND", b"")


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


def assert_gives(picture, wanted, tolerance=0):
    image, wanted = decode(picture), np.asarray(wanted).astype(int)
    assert image.mode == "RGB" and image.size == upright_size(picture) == wanted.shape[1::-1]
    assert np.abs(np.asarray(image) - wanted).max() <= tolerance


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_picture_is_turned_upright(form, orientation, tmp_path):
    (path := tmp_path / "picture").write_bytes(file := saved(UPRIGHT, form, exif=exif(orientation)))
    with Image.open(path) as opened:
        wanted = ImageOps.exif_transpose(opened)
        assert wanted.size == ((15, 24) if 5 <= orientation <= 8 else (24, 15))
        assert_gives(file, wanted)
        assert_gives(opened, wanted)
        assert_gives(wanted, wanted)


def test_an_orientation_after_the_pixels_counts_and_a_damaged_one_does_not():
    file = saved(UPRIGHT)
    late = file[:-12] + chunk(b"eXIf", exif(6).tobytes()[6:]) + file[-12:]
    assert_gives(late, np.rot90(UPRIGHT, -1))
    assert_gives(file[:-12] + chunk(b"eXIf", b"nonsense") + file[-12:], UPRIGHT)


def test_each_mode_gives_its_rgb_picture():
    grey, palette = UPRIGHT.convert("L"), UPRIGHT.quantize(64)
    as_grey = np.dstack([grey] * 3)
    colours = np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]
    assert_gives(saved(UPRIGHT, "WEBP", lossless=True), UPRIGHT)
    assert_gives(saved(grey), as_grey)
    assert_gives(saved(grey, "JPEG", quality=100, progressive=True), as_grey, 2)
    assert_gives(saved(grey.convert("1")), np.dstack([grey.convert("1")] * 3) * 255)
    assert_gives(saved(palette), colours)
    assert_gives(saved(palette, "GIF", save_all=True, append_images=[noise(24, 15, 1)]), colours)
    assert_gives(saved(UPRIGHT.convert("CMYK"), "JPEG", quality=100), UPRIGHT, 3)
    # A phone's portrait photo has a second picture in the same file.
    assert_gives(saved(grey, "MPO", quality=100, save_all=True, append_images=[noise(9, 9)]), as_grey, 2)
    for colour_type, pixels, wanted in ((0, grey, as_grey), (2, UPRIGHT, UPRIGHT)):
        rows = (np.asarray(pixels).astype(int) * 257).astype(">u2")
        assert_gives(png(24, 15, 16, colour_type, [row.tobytes() for row in rows]), wanted)


def test_what_is_transparent_is_white():
    alpha = np.asarray(noise(24, 15, 1))[..., :1]
    for opaque in (UPRIGHT, UPRIGHT.convert("L")):
        wanted = np.asarray(opaque.convert("RGB")) * (alpha / 255) + (255 - alpha)
        (clear := opaque.copy()).putalpha(Image.fromarray(alpha[..., 0]))
        assert_gives(saved(clear), wanted.round(), 1)
        assert_gives(saved(clear, "WEBP", lossless=True), wanted.round(), 1)
    palette = UPRIGHT.quantize(4)
    wanted = np.where(np.asarray(palette)[..., None] == 2, 255, palette.convert("RGB"))
    assert_gives(saved(palette, transparency=2), wanted)
    assert_gives(saved(palette, "GIF", transparency=2), wanted)
    keyed = png(2, 1, 16, 0, [b"\x10\x00\x10\x01"], chunk(b"tRNS", b"\x10\x00"))
    assert_gives(keyed, [[[255] * 3, [16] * 3]])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_sizes_are_known_and_limited_before_any_decoding(monkeypatch):
    files = [saved(UPRIGHT, form) for form in ("PNG", "JPEG", "WEBP", "GIF")]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    assert [upright_size(file) for file in files] == [(24, 15)] * 4
    assert upright_size(png(10_000, 8_000, 8, 2, [])) == (10_000, 8_000)
    for size in ((10_000, 8_001), (12_000, 9_000), (60_000, 60_000), (65_536, 1)):
        for read in (upright_size, decode):
            with pytest.raises(RequestError, match="80,000,000 pixels"):
                read(png(*size, 8, 2, []))


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        (b"", "not a PNG, JPEG, WebP or GIF"),
        (saved(UPRIGHT, "TIFF"), "not a PNG, JPEG, WebP or GIF"),
        (saved(UPRIGHT)[:-60], "damaged"),
        (saved(UPRIGHT, "JPEG")[:-60], "damaged"),
        (Image.new("F", (2, 2)), "mode F"),
        (Image.new("RGB", (0, 2)), "0 by 2"),
    ],
    ids=range(6),
)
def test_what_cannot_be_read_is_refused(picture, message):
    with pytest.raises(RequestError, match=message):
        decode(picture)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_is_refused_or_has_the_size_of_its_header(form):
    rng, file, refused = random.Random(0), saved(UPRIGHT, form, exif=exif(6)), 0
    for _ in range(300):
        damaged = bytearray(file)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(rng.choice([60, len(file)]))
            damaged[at : at + rng.choice([1, 1, 1, 9])] = rng.randbytes(1)
        try:
            if max(size := upright_size(bytes(damaged))) < 1000:
                assert decode(bytes(damaged)).size == size
        except RequestError:
            refused += 1
    assert refused


def test_data_urls_are_read_as_clients_write_them(tmp_path):
    file = bytes(range(256)) * 2
    plain = base64.b64encode(file).decode()
    spellings = [base64.encodebytes(file).decode(), base64.urlsafe_b64encode(file).decode()]
    for text in (plain, plain.rstrip("="), plain.replace("+", "%2B"), *spellings):
        assert read_data_url(f"DATA:image/jpg;charset=utf-8;base64,{text}") == file
    for url in (plain, "file:///picture.png", "data:,text", "data:;base64,a", "data:;base64,\ud800é*"):
        with pytest.raises(RequestError, match="base64"):
            read_data_url(url)
    with pytest.raises(RequestError, match="32 MiB"):
        read_data_url(data_url(large := bytes(MOST_BYTES + 1)))
    (tmp_path / "large").write_bytes(large)
    for name, message in (("large", "32 MiB"), ("absent", "No such file"), ("", "directory")):
        with pytest.raises(RequestError, match=message):
            read_file(tmp_path / name)
