"""Compares how qat reads image folders with Pillow: python check_images.py BIN_FOLDER

Each image is turned upright, made RGB, and then sized in several ways: as torchvision does it, with each filter; as
detectors take it, in a grey box with blue first; and as the image processors of transformers do for a
preprocessor_config.json. JPEG decoders and resampling round differently, so pixels may differ by a few levels.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from check_quantize import call
from onnx import helper
from PIL import ExifTags, Image, ImageOps
from PIL.Image import Resampling

RESIZE = 40
CROP = 32
# The mean difference that an image may have, in levels of 255.
MEAN_LIMIT = 1.0


@dataclass
class Sizing:
    """One way to size an image, in Pillow and in qat."""

    name: str
    by_pillow: Callable[[Image.Image], Any]
    flags: Sequence[str] = ()
    config: dict[str, Any] | None = None


def write_images(folder: Path) -> None:
    random = np.random.default_rng(0)
    kinds = [("RGB", "jpg"), ("L", "JPEG"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "PNG"), ("LA", "png"), ("1", "png")]
    for number, (mode, extension) in enumerate(kinds * 4):
        coarse = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8))
        image = coarse.resize((int(random.integers(30, 150)), int(random.integers(30, 150)))).convert(mode)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = number % 8 + 1
        image.save(folder / f"{number:02}.{extension}", exif=exif, quality=95, progressive=number % 2)
    # Only fine detail tells one filter from another.
    for width, height in ((23, 31), (97, 61)):
        Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)).save(folder / f"noise{width}.png")


def boxed(image: Image.Image) -> Any:
    width, height = (round(CROP * side / max(image.size)) for side in image.size)
    box = Image.new("RGB", (CROP, CROP), (114, 114, 114))
    box.paste(image.resize((width, height), Resampling.BILINEAR), ((CROP - width) // 2, (CROP - height) // 2))
    return np.asarray(box)[..., ::-1]


def cropped(image: Image.Image, shorter_side: int, resample: Resampling, rounded: Callable[[float], int]) -> Any:
    """torchvision rounds the place of the crop to the nearest pixel, and transformers rounds it down."""
    width, height = (shorter_side * side // min(image.size) for side in image.size)
    left = rounded((width - CROP) / 2)
    top = rounded((height - CROP) / 2)
    return np.asarray(image.resize((width, height), resample).crop((left, top, left + CROP, top + CROP)))


def sizings() -> list[Sizing]:
    all_sizings = [Sizing("a letterbox", boxed, ["--letterbox", "--bgr"])]
    for resample in (Resampling.BILINEAR, Resampling.BICUBIC, Resampling.LANCZOS):
        by_pillow = partial(cropped, shorter_side=RESIZE, resample=resample, rounded=round)
        name = resample.name.lower()
        all_sizings.append(Sizing(name, by_pillow, ["--resize", str(RESIZE), "--interpolation", name]))
    processors: list[tuple[str, Callable[[Image.Image], Any], dict[str, Any]]] = [
        ("ViT", lambda image: np.asarray(image.resize((CROP, CROP), Resampling.BILINEAR)), {"size": CROP}),
        (
            "MobileNetV2",
            lambda image: np.asarray(image.resize((CROP, CROP), Resampling.NEAREST)),
            {"size": {"height": CROP, "width": CROP}, "resample": 0},
        ),
        (
            "CLIP",
            partial(cropped, shorter_side=RESIZE, resample=Resampling.BICUBIC, rounded=int),
            {"size": RESIZE, "crop_size": CROP, "do_center_crop": True},
        ),
        (
            "ConvNext",
            partial(cropped, shorter_side=int(CROP / 0.875), resample=Resampling.BICUBIC, rounded=int),
            {"size": {"shortest_edge": CROP}, "crop_pct": 0.875, "resample": 3},
        ),
    ]
    for name, by_processor, config in processors:
        config |= {"image_processor_type": f"{name}ImageProcessor", "do_rescale": False}
        all_sizings.append(Sizing(f"{name}'s configuration", by_processor, config=config))
    return all_sizings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    qat = parser.parse_args().binaries / "qat"
    has_failed = False
    with tempfile.TemporaryDirectory() as scratch:
        images, model, out = (Path(scratch) / name for name in ("images", "same.onnx", "out.npz"))
        images.mkdir()
        write_images(images)
        x, y = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", CROP, CROP, 3])] for name in "xy")
        onnx.save(helper.make_model(helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "g", x, y)), model)
        for sizing in sizings():
            model.with_name("preprocessor_config.json").write_text(json.dumps(sizing.config or {}))
            call(qat, "run", model, "--data", images, "--pixel-range", "0..255", *sizing.flags, "--out", out)
            errors = {}
            for path, ours in zip(sorted(images.iterdir()), np.load(out)["y"], strict=True):
                theirs = sizing.by_pillow(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
                errors[path.name] = np.abs(ours - theirs).mean()
            worst = max(errors, key=errors.__getitem__)
            print(
                f"{sizing.name}: the worst of {len(errors)}, {worst}, differs by {errors[worst]:.2f} levels on average"
            )
            has_failed |= not errors[worst] <= MEAN_LIMIT
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main()
