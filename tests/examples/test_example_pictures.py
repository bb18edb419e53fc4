"""The examples read pictures and folders, as people save them, just as they read clean ones."""

import re
import struct
import zlib
from pathlib import Path

import image_data
import numpy as np
import pytest
from biggan import data
from PIL import ExifTags, Image

pytestmark = pytest.mark.backends("executor")

# No two values are alike, so that any turn, flip or swap of colours shows.
COLOUR = (np.arange(4 * 6 * 3).reshape(4, 6, 3) * 3).astype(np.uint8)
GREY = np.linspace(0, 255, 4 * 6).reshape(4, 6).astype(np.uint8)

# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: lambda pixels: pixels,
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    (tmp_path / "here").mkdir()  # So that ".." is this test's own too.
    monkeypatch.chdir(tmp_path / "here")


def save(name, pixels=COLOUR, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(name, **options)


def assert_reads_as(name, pixels):
    expected = pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)
    np.testing.assert_array_equal(np.asarray(image_data.read(name)), expected, strict=True)


def widened(pixels):
    """In 16 bits. The two bytes differ, so that taking the wrong one shows."""
    return pixels.astype(np.uint16) * 256 + 128


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


# ---- Pixels ----


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2"), ("a.pgm", "<u2")]
)
def test_16_bit_grey_is_scaled(name, dtype):
    save(name, widened(GREY).astype(dtype))
    assert_reads_as(name, GREY)


def test_16_bit_colour_png_is_scaled():
    """Pillow cannot write this file, nor the next."""
    header = b"IHDR" + struct.pack(">2I5B", 6, 4, 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.tobytes() for row in widened(COLOUR).astype(">u2"))
    chunks = [
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (header, b"IDAT" + zlib.compress(rows), b"IEND")
    ]
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    assert_reads_as("a.png", COLOUR)


def test_16_bit_colour_tiff_is_scaled():
    pixels = widened(COLOUR).astype("<u2").tobytes()
    # Width, height, bits, RGB, where the pixels start, colours, and how many bytes they take.
    tags = {256: 6, 257: 4, 258: 16, 262: 2, 273: 8, 277: 3, 279: len(pixels)}
    entries = b"".join(struct.pack("<2H2I", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    Path("a.tif").write_bytes(b"II*\0" + struct.pack("<I", 8 + len(pixels)) + pixels + directory)
    assert_reads_as("a.tif", COLOUR)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(
    ("name", "saved", "seen"),
    [
        ("colour.png", COLOUR, COLOUR),
        ("colour.webp", COLOUR, COLOUR),
        ("colour.tif", COLOUR, COLOUR),
        ("grey.tif", GREY, GREY),
        ("16-bit.png", widened(GREY), GREY),
        ("16-bit.tif", widened(GREY), GREY),
        # JPEG keeps flat blocks of 8x8 exactly.
        ("blocks.JPG", *[GREY.repeat(8, 0).repeat(8, 1)] * 2),
    ],
)
def test_a_picture_is_turned_upright(name, saved, seen, orientation):
    options = {".webp": {"lossless": True}, ".JPG": {"quality": 100}}.get(Path(name).suffix, {})
    save(name, STORED[orientation](saved), exif=exif(orientation), **options)
    assert_reads_as(name, seen)


def test_unreadable_exif_data_is_ignored():
    save("a.png", exif=b"Exif\0\0not a TIFF header")
    assert_reads_as("a.png", COLOUR)


def test_a_tag_of_the_wrong_type_does_not_stop_the_turn():
    orientation = struct.pack("<2H2I", ExifTags.Base.Orientation, 3, 1, 6)
    resolution_as_text = struct.pack("<2HI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    tags = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    save("a.png", STORED[6](COLOUR), exif=tags)
    assert_reads_as("a.png", COLOUR)


@pytest.mark.parametrize(
    ("name", "image", "seen"),
    [
        ("palette.png", Image.fromarray(COLOUR).quantize(), COLOUR),
        ("palette.gif", Image.fromarray(COLOUR).quantize(), COLOUR),
        ("cmyk.tif", Image.fromarray(COLOUR).convert("CMYK"), COLOUR),
        ("cmyk.jpg", Image.new("CMYK", (6, 4), (0, 255, 255, 0)), np.full_like(COLOUR, (255, 0, 0))),
        ("opaque.png", Image.fromarray(COLOUR).convert("RGBA"), COLOUR),
        ("grey.png", Image.fromarray(GREY), GREY),
        ("1-bit.png", Image.fromarray(GREY > 99), (GREY > 99) * np.uint8(255)),
    ],
)
def test_other_colour_modes_become_rgb(name, image, seen):
    image.save(name)
    assert_reads_as(name, seen)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_alpha_is_blended_with_white(mode):
    grey_and_alpha = np.uint8([[[0, 0], [90, 0], [0, 51], [90, 255]]])
    Image.fromarray(grey_and_alpha).convert(mode).save("a.png")
    assert_reads_as("a.png", np.uint8([[255, 255, 204, 90]]))


@pytest.mark.parametrize(
    ("image", "black"),
    [
        (Image.fromarray(GREY), 0),
        (Image.fromarray(GREY).convert("P"), 0),
        (Image.fromarray(GREY).convert("RGB"), (0, 0, 0)),
        (Image.fromarray(GREY * np.uint16(257)), 0),
    ],
)
def test_a_transparent_colour_is_white(image, black):
    image.save("a.png", transparency=black)
    assert_reads_as("a.png", np.where(GREY, GREY, 255))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_pixels_of_unknown_range_are_refused(dtype):
    save("a.tif", GREY.astype(dtype))
    with pytest.raises(SystemExit, match=r"Cannot read a\.tif as an image: .* 8 or 16 unsigned bits"):
        image_data.read("a.tif")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("empty.jpg", lambda content: b""),
        ("page.jpg", lambda content: b"<html>Not found</html>"),
        ("cut.jpg", lambda content: content[:-10]),
        ("cut.png", lambda content: content[:50]),
        ("cut.tif", lambda content: content[:-10]),
        ("cut.ppm", lambda content: content[:5]),
        ("huge.bmp", lambda content: content[:18] + struct.pack("<2I", 1 << 20, 1 << 20) + content[26:]),
    ],
)
def test_a_damaged_picture_is_named(name, damage):
    save(name)
    Path(name).write_bytes(damage(Path(name).read_bytes()))
    with pytest.raises(SystemExit, match=re.escape(f"Cannot read {name} as an image")):
        image_data.read(name)


def test_biggan_reads_pictures_as_the_others_do():
    save("cat/a.png", STORED[6](widened(GREY)), exif=exif(6))
    image, _ = data.image_folder(Path(), 4)[0][0]
    np.testing.assert_array_equal(((image + 1) * 127.5).round(), [GREY[:, 1:5]] * 3)


# ---- Folders ----

LABELS = {"cat/A.JPG": 0, "cat/b.jfif": 0, "cat/trip.jpg/c.png": 0, "dog.jpg/d.PNG": 1, "dog.jpg/e.gif": 1}
HIDDEN_PICTURES = [".ipynb_checkpoints/a.png", "cat/.ipynb_checkpoints/A-checkpoint.JPG", "cat/.draft.png"]
NOT_PICTURES = [".DS_Store", "cat/.DS_Store", "cat/._A.JPG", "cat/Thumbs.db", "__MACOSX/cat/._A.JPG"]

anywhere = pytest.mark.parametrize("folder", ["pets", ".", "../pets", ".pets", ".cache/pets"])


def write_cluttered(folder):
    for name in [*LABELS, *HIDDEN_PICTURES]:
        save(folder / name)
    for name in NOT_PICTURES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"\0\5\x16\7")
    return folder


def assert_has_only_the_pets(dataset, folder):
    assert dataset.classes == ["cat", "dog.jpg"]
    assert [Path(file) for file, _ in dataset.samples] == [folder / name for name in LABELS]
    assert [label for _, label in dataset] == list(LABELS.values())


@anywhere
def test_unlabelled_pictures_leave_out_clutter(folder):
    folder = write_cluttered(Path(folder))
    assert image_data.Pictures([folder], np.asarray).files == [folder / name for name in LABELS]


@anywhere
def test_class_folders_leave_out_clutter(folder):
    splits = [write_cluttered(Path(folder, split)) for split in ("train", "val")]
    (splits[0] / ".only_here").mkdir()
    datasets = image_data.class_folders(Path(folder), image_data.centre(4), image_data.centre(4))
    for dataset, split in zip(datasets, splits, strict=True):
        assert_has_only_the_pets(dataset, split)


@anywhere
def test_biggan_leaves_out_clutter(folder):
    dataset, classes = data.image_folder(write_cluttered(Path(folder)), 4)
    assert classes == 2
    assert_has_only_the_pets(dataset, Path(folder))


def test_a_hidden_picture_is_read_when_it_is_named():
    save(".draft.png")
    np.testing.assert_array_equal(list(image_data.Pictures([Path(".draft.png")], np.asarray)), [COLOUR])


def test_a_folder_of_only_clutter_is_refused():
    for split in "train", "val":
        save(f"pets/{split}/.ipynb_checkpoints/a.png")
    with pytest.raises(SystemExit, match="Found no images at pets"):
        image_data.Pictures([Path("pets")], np.asarray)
    with pytest.raises(SystemExit, match="Found only hidden folders in pets/train"):
        image_data.class_folders(Path("pets"), image_data.centre(4), image_data.centre(4))
