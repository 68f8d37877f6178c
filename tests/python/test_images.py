"""Compares how qat reads a folder of images with Pillow.

Each image is turned upright, made RGB, and then sized in several ways: as torchvision does it, with each filter; as
detectors take it, in a grey box with blue first; and as the image processors of transformers do for a
preprocessor_config.json.
"""

import json
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper
from PIL import ExifTags, Image, ImageOps
from PIL.Image import Resampling

from tests.python.support.graphs import float_model

RESIZE = 40
CROP = 32
# JPEG decoders and resampling round differently. This bounds an image's mean difference, in levels out of 255.
MAX_MEAN_DIFFERENCE = 1.0
# Pillow's mode, and the file's extension.
KINDS = [("RGB", "jpg"), ("L", "JPEG"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "PNG"), ("LA", "png"), ("1", "png")]


@pytest.fixture
def images(tmp_path):
    """A folder of images of every kind and orientation, in random sizes."""
    folder = tmp_path / "images"
    folder.mkdir()
    random = np.random.default_rng(0)
    for number, (mode, extension) in enumerate(KINDS * 4):
        coarse = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8))
        size = (int(random.integers(30, 150)), int(random.integers(30, 150)))
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = number % 8 + 1
        image = coarse.resize(size).convert(mode)
        image.save(folder / f"{number:02}.{extension}", exif=exif, quality=95, progressive=number % 2)
    # Only fine detail tells one filter from another.
    for width, height in ((23, 31), (97, 61)):
        Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)).save(folder / f"noise{width}.png")
    return folder


def stretched(image, resample):
    return np.asarray(image.resize((CROP, CROP), resample))


def cropped(image, shorter_side, resample, rounded):
    """Resizes and crops. torchvision rounds the crop's place to the nearest pixel, and transformers rounds it down."""
    width, height = (shorter_side * side // min(image.size) for side in image.size)
    left = rounded((width - CROP) / 2)
    top = rounded((height - CROP) / 2)
    return np.asarray(image.resize((width, height), resample).crop((left, top, left + CROP, top + CROP)))


def letterboxed_bgr(image):
    width, height = (round(CROP * side / max(image.size)) for side in image.size)
    box = Image.new("RGB", (CROP, CROP), (114, 114, 114))
    box.paste(image.resize((width, height), Resampling.BILINEAR), ((CROP - width) // 2, (CROP - height) // 2))
    return np.asarray(box)[..., ::-1]


def assert_pixels(binaries, images, by_pillow, flags=(), config=None):
    """Runs the images through a model that returns its input, and compares each with what Pillow makes of it."""
    folder = images.parent
    shape = ["n", CROP, CROP, 3]
    nodes = [helper.make_node("Identity", ["x"], ["y"])]
    model = float_model("same", nodes, {"x": shape}, {"y": shape}, {}, onnx.defs.onnx_opset_version(), onnx.IR_VERSION)
    onnx.save(model, folder / "same.onnx")
    (folder / "preprocessor_config.json").write_text(json.dumps(config or {}))
    reading = ["--data", images, "--pixel-range", "0..255", *flags]
    binaries.qat("run", folder / "same.onnx", *reading, "--out", folder / "out.npz")

    for path, ours in zip(sorted(images.iterdir()), np.load(folder / "out.npz")["y"], strict=True):
        theirs = by_pillow(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
        assert np.abs(ours - theirs).mean() <= MAX_MEAN_DIFFERENCE, path.name


def test_letterbox(binaries, images):
    assert_pixels(binaries, images, letterboxed_bgr, ["--letterbox", "--bgr"])


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
def test_resize_and_crop(binaries, images, interpolation):
    by_pillow = partial(cropped, shorter_side=RESIZE, resample=Resampling[interpolation.upper()], rounded=round)
    assert_pixels(binaries, images, by_pillow, ["--resize", RESIZE, "--interpolation", interpolation])


# What each image processor of transformers does, under which configuration.
PROCESSORS = {
    "ViT": (partial(stretched, resample=Resampling.BILINEAR), {"size": CROP}),
    "MobileNetV2": (
        partial(stretched, resample=Resampling.NEAREST),
        {"size": {"height": CROP, "width": CROP}, "resample": 0},
    ),
    "CLIP": (
        partial(cropped, shorter_side=RESIZE, resample=Resampling.BICUBIC, rounded=int),
        {"size": RESIZE, "crop_size": CROP, "do_center_crop": True},
    ),
    "ConvNext": (
        partial(cropped, shorter_side=int(CROP / 0.875), resample=Resampling.BICUBIC, rounded=int),
        {"size": {"shortest_edge": CROP}, "crop_pct": 0.875, "resample": 3},
    ),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_preprocessor_config(binaries, images, name):
    by_pillow, settings = PROCESSORS[name]
    config = settings | {"image_processor_type": f"{name}ImageProcessor", "do_rescale": False}
    assert_pixels(binaries, images, by_pillow, config=config)
