import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from helpers import encoded, picture
from PIL import Image, ImageOps

from hf_vit import HfVitError, load_image
from hf_vit.data.images import decode
from hf_vit.data.preprocess import Preprocessing

PHOTO = picture((150, 90, 60))


def levels(source, **options):
    return np.asarray(load_image(source, **options)).astype(int)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF", "BMP", "GIF"])
def test_every_format_loads_whatever_its_extension(format, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(encoded(PHOTO, format))
    assert levels(tmp_path / "photo.jpg").mean((0, 1)) == pytest.approx((150, 90, 60), abs=3)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("deep", [False, True])
def test_pictures_come_out_upright(format, orientation, deep):
    grey, exif = PHOTO.convert("L"), Image.Exif()
    exif[0x0112] = grey.getexif()[0x0112] = orientation
    stored = (
        Image.fromarray(np.asarray(grey).astype(np.uint16) * 257) if deep else PHOTO.convert("L")
    )
    decoded, upright = decode(encoded(stored, format, exif=exif)), ImageOps.exif_transpose(grey)
    assert decoded.image.convert("L").tobytes() == upright.tobytes()
    assert decoded.full_size == upright.size
    assert load_image(decoded.image).tobytes() == decoded.image.tobytes()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_becomes_white(mode):
    image = Image.new(mode, (4, 4))
    assert levels(encoded(image, **({"transparency": 0} if mode == "P" else {}))).min() == 255


def test_cmyk_becomes_rgb():
    assert levels(encoded(PHOTO.convert("CMYK"), "TIFF")).tolist() == levels(PHOTO).tolist()


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, imagecodecs.tiff_encode])
@pytest.mark.parametrize("factor", [257, 256, 64, 16, 4, 1])
@pytest.mark.parametrize("grey", [False, True])
def test_deep_copies_equal_the_photo(encode, factor, grey):
    photo = picture((200, 200, 200)).convert("L" if grey else "RGB")
    options = {} if grey or encode is imagecodecs.png_encode else {"photometric": "rgb"}
    data = bytes(encode(np.asarray(photo).astype(np.uint16) * factor, **options))
    assert (levels(data) == levels(photo)).all()


def test_a_dark_photo_stays_dark_in_16_bits():
    dark = np.asarray(PHOTO.convert("L")) // 8
    assert (levels(Image.fromarray(dark.astype(np.uint16) * 257))[..., 0] == dark).all()


def test_a_settled_depth_keeps_dim_images_dim():
    dim = Image.fromarray(np.full((4, 4), 800, np.uint16))
    assert (levels(dim).max(), levels(dim, bit_depth=12).max()) == (200, 50)
    with pytest.raises(HfVitError, match="10-bit data, but the model expects 8-bit"):
        load_image(dim, bit_depth=8)


def test_a_callers_image_is_left_alone():
    image = PHOTO.copy()
    image.getexif()[0x0112] = 6
    assert load_image(image).size == (36, 40)
    assert (image.size, image.getexif()[0x0112]) == ((40, 36), 6)


def png_header(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return (
        encoded(PHOTO)[:12] + header + struct.pack(">I", zlib.crc32(header)) + encoded(PHOTO)[33:]
    )


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is empty"),
        (b"just words", "not an image"),
        (encoded(picture(size=(200, 200)), "JPEG")[:3000], "truncated"),
        (png_header(50_000, 50_000), "limit of 178,956,970 pixels"),
    ],
    ids=["empty", "text", "truncated", "huge"],
)
def test_bad_files_are_named_with_the_reason(data, reason, tmp_path):
    (tmp_path / "bad.jpg").write_bytes(data)
    with pytest.raises(HfVitError, match=f"bad.jpg.*{reason}"):
        load_image(tmp_path / "bad.jpg")


def test_a_large_jpeg_decodes_small_and_keeps_its_size():
    decoded = Preprocessing().decode(encoded(PHOTO.resize((4000, 3000)), "JPEG"))
    assert (decoded.image.size, decoded.full_size) == ((500, 375), (4000, 3000))


def test_a_thin_strip_is_not_enlarged_whole():
    assert Preprocessing(resize=256).fit(Image.new("RGB", (2_000_000, 1))).shape == (3, 224, 224)


def test_real_files_have_their_known_values(real_data):
    folder = real_data / "formats"
    files = {file.name: file for file in folder.rglob("*.*")}
    assert len([load_image(file, min_side=64) for file in files.values()]) == 195
    for name, mean in {
        "basn0g16.png": 143.8,
        "basn4a16.png": 214.2,
        "transparent.webp": 205.9,
    }.items():
        assert levels(files[name]).mean() == pytest.approx(mean, abs=0.5)
    assert (
        levels(files["tiff_16bit_RGB.tiff"]) == levels(files["tiff_16bit_RGB_target.png"])
    ).all()
    assert 60 < levels(files["16bit.MM.cropped.tif"]).mean() < 200
    upright = levels(files["Landscape_1.jpg"])
    assert all(abs(levels(files[f"Landscape_{n}.jpg"]) - upright).mean() < 12 for n in range(9))
    # Its colours are in Display P3.
    phone = files["iphone_13_pro_max.HEIC"]
    assert abs(levels(phone)[::20, ::20] - np.asarray(Image.open(phone))[::20, ::20]).mean() > 0.3


@pytest.mark.parametrize(("orientation", "size"), [(1, (801, 804)), (6, (804, 801))])
def test_a_reduced_jpeg_that_looks_square_keeps_its_true_size(orientation, size):
    exif = Image.Exif()
    exif[0x0112] = orientation
    decoded = decode(encoded(picture(size=(801, 804)), "JPEG", exif=exif), min_side=100)
    assert (decoded.image.size, decoded.full_size) == ((101, 101), size)
