import io
import json
import struct
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from helpers import encoded, picture, python, write_files
from PIL import Image, ImageCms, ImageOps

from hf_vit import Classifier, HfVitError, load_image
from hf_vit.data import images
from hf_vit.data.catalog import load_catalog
from hf_vit.data.images import decode
from hf_vit.data.parallel import Budget
from hf_vit.data.preprocess import Preprocessing
from hf_vit.data.scaling import Scaling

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
    decoded, upright = (
        decode(encoded(stored, format, exif=exif), Scaling()),
        ImageOps.exif_transpose(grey),
    )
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
    decoded = decode(encoded(picture(size=(801, 804)), "JPEG", exif=exif), Scaling(), 100)
    assert (decoded.image.size, decoded.full_size) == ((101, 101), size)


def tiff(values, **options):
    tifffile.imwrite(stream := io.BytesIO(), values, **options)
    return stream.getvalue()


GREY = np.asarray(picture((200, 200, 200)).convert("L"))
BANDS = np.stack([GREY, GREY // 2, GREY // 4, 255 - GREY, GREY.T[:36, :1].repeat(40, 1)])


@pytest.mark.parametrize("colour", [False, True])
def test_floats_span_0_to_1_despite_a_stray_pixel(colour):
    expected = levels(PHOTO if colour else PHOTO.convert("L"))
    values = (expected if colour else expected[..., 0]).astype(np.float32) / 255
    values[0, 0], values[0, 1] = 1.2 if colour else 900, np.nan
    data = tiff(values, photometric="rgb" if colour else "minisblack")
    assert (levels(data)[1:] == expected[1:]).all()


def test_16_bit_min_is_white_is_not_inverted():
    for factor in (257, 16):
        data = tiff((255 - GREY // 4).astype(np.uint16) * factor, photometric="miniswhite")
        assert (levels(data)[..., 0] == GREY // 4).all()


STACKS = {
    "imagej": lambda v: tiff(v, imagej=True, metadata={"axes": "CYX"}),
    "hyperstack": lambda v: tiff(np.stack([v, v // 2]), imagej=True, metadata={"axes": "ZCYX"}),
    "ome": lambda v: tiff(
        np.stack([v, v // 2], 1), ome=True, photometric="minisblack", metadata={"axes": "CZYX"}
    ),
    "planes": lambda v: tiff(v, photometric="minisblack", planarconfig="separate"),
    "bands": lambda v: tiff(np.moveaxis(v, 0, -1), photometric="minisblack", planarconfig="contig"),
    "unnamed": lambda v: tiff(v, photometric="minisblack"),
    "unnamed, last": lambda v: tiff(np.moveaxis(v, 0, -1), photometric="minisblack"),
}


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("factor", [np.uint8(1), np.uint16(16)])
def test_every_channel_of_a_scientific_tiff_is_read(stack, factor):
    values, expected = BANDS * factor, np.moveaxis(BANDS, 0, -1)
    assert (levels(STACKS[stack](values[:3])) == expected[..., :3]).all()
    assert (levels(STACKS[stack](values[:2]))[..., :2] == expected[..., :2]).all()
    assert (levels(STACKS[stack](values), channels=(5, 1, 4)) == expected[..., [4, 0, 3]]).all()
    with pytest.raises(HfVitError, match=r"5 channels.*--channels"):
        load_image(STACKS[stack](values))


@pytest.mark.parametrize(
    ("low", "high", "kind"),
    [
        (0, 4000, np.uint16),
        (29_000, 30_000, np.uint16),
        (-1000, 400, np.int16),
        (0, 0.02, np.float32),
    ],
)
def test_a_data_set_has_one_scale_that_outliers_do_not_set(low, high, kind, tmp_path):
    ramp = np.linspace(low, high, 1024).reshape(32, 32)
    images = {f"full/{n}.tif": np.roll(ramp, n) for n in range(20)}
    images |= {"dim/0.tif": (ramp + low) / 2, "dim/white.tif": ramp * 0 + 15 * high}
    images["full/0.tif"][0, 0] = 16 * high if low == 0 else high
    clipped = {
        name: values.clip(max=65535 if low >= 0 else 32767) for name, values in images.items()
    }
    if low > 0:
        del clipped["dim/white.tif"]
    write_files(tmp_path, [(name, tiff(values.astype(kind))) for name, values in clipped.items()])
    catalog = load_catalog(tmp_path)
    saved = json.loads(json.dumps(Preprocessing(scaling=catalog.scaling).to_processor()))
    scaling = Preprocessing.from_processor(saved).scaling
    full, dim = (
        np.asarray(decode(tmp_path / f"{n}/0.tif", scaling).image) for n in ("full", "dim")
    )
    assert len(np.unique(full)) > 220 and 110 < dim.max() < 135
    assert [each.file for each in catalog.skipped] == ["dim/white.tif"] * (low <= 0)


def test_a_large_profile_and_a_mistyped_tag_are_no_reason_to_refuse():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert abs(levels(encoded(PHOTO, icc_profile=profile + bytes(1_400_000))) - PHOTO).max() <= 1
    tags = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert load_image(encoded(PHOTO, "JPEG", exif=exif)).size == (36, 40)


def test_arrays_and_tensors_are_images(trained):
    array = np.array(PHOTO)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    for image in (array, array / 255, array.astype(np.int64), tensor, tensor / 255, tensor.numpy()):
        assert (levels(image) == array).all()
    classifier = Classifier.from_pretrained(trained)
    assert classifier.predict(tensor) == classifier.predict(PHOTO)
    assert classifier.probabilities(torch.stack([tensor] * 3)).shape == (3, 3)
    with pytest.raises(HfVitError, match="as if normalized"):
        load_image(tensor / 64 - 2)


def test_threads_decode_no_more_pixels_at_once_than_the_budget(monkeypatch):
    monkeypatch.setattr(images, "_pixel_budget", Budget(2 * 40 * 36))
    inside, most, fit = [], [], Preprocessing.fit

    def slow_fit(self, image):
        inside.append(image)
        most.append(len(inside))
        time.sleep(0.02)
        inside.pop()
        return fit(self, image)

    monkeypatch.setattr(Preprocessing, "fit", slow_fit)
    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(Preprocessing().load, [encoded(PHOTO)] * 16))) == 16
    assert max(most) <= 2


PEAK_OF_DECODING = """
import re, sys
from concurrent.futures import ThreadPoolExecutor
from hf_vit.data import images, parallel, scaling

def decode(file):
    with images.decoding(file, scaling.Scaling(), None) as decoded:
        return decoded.full_size

images._pixel_budget = parallel.Budget(6000**2)
with ThreadPoolExecutor(8) as pool:
    list(pool.map(decode, [sys.argv[1]] * int(sys.argv[2])))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_give_a_large_images_memory_back(tmp_path):
    Image.new("RGB", (6000, 6000)).save(file := tmp_path / "large.png", compress_level=1)
    one, eight = (int(python("-c", PEAK_OF_DECODING, file, count).stdout) for count in (1, 8))
    assert eight < 1.3 * one


def test_gaps_in_a_map_and_a_fourth_band_leave_the_picture_alone():
    heights = GREY.astype(np.float32) * 4
    heights[:10] = np.finfo(np.float32).min
    assert (levels(tiff(heights))[10:, :, 0] == GREY[10:]).all()
    bands = np.moveaxis(BANDS[[0, 1, 2, 2]], 0, -1).astype(np.uint16) * 16
    assert (levels(tiff(bands, photometric="rgb")) == bands[..., :3] // 16).all()
