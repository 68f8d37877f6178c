"""Compares how qat reads image folders with Pillow: python check_images.py BIN_FOLDER

Each image is turned upright, made RGB, resized and cropped at its centre as torchvision does it; and then, as
detectors take it, fitted into a grey box with blue first. JPEG decoders and resampling round differently, so pixels
may differ by a few levels.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from check_quantize import call
from onnx import helper
from PIL import ExifTags, Image, ImageOps

RESIZE, CROP = 40, 32
# Of 255.
MEAN_LIMIT = 1.0


def write_images(folder: Path) -> None:
    random = np.random.default_rng(0)
    kinds = [("RGB", "jpg"), ("L", "JPEG"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "PNG"), ("LA", "png"), ("1", "png")]
    for number, (mode, extension) in enumerate(kinds * 4):
        coarse = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8))
        image = coarse.resize((int(random.integers(30, 150)), int(random.integers(30, 150)))).convert(mode)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = number % 8 + 1
        image.save(folder / f"{number:02}.{extension}", exif=exif, quality=95, progressive=number % 2)


def boxed(image: Image.Image) -> Any:
    width, height = (round(CROP * side / max(image.size)) for side in image.size)
    box = Image.new("RGB", (CROP, CROP), (114, 114, 114))
    box.paste(image.resize((width, height), Image.Resampling.BILINEAR), ((CROP - width) // 2, (CROP - height) // 2))
    return np.asarray(box)[..., ::-1]


def cropped(image: Image.Image) -> Any:
    width, height = (RESIZE * side // min(image.size) for side in image.size)
    left, top = round((width - CROP) / 2), round((height - CROP) / 2)
    return np.asarray(
        image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + CROP, top + CROP))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    qat = parser.parse_args().binaries / "qat"
    with tempfile.TemporaryDirectory() as scratch:
        images, model, out = (Path(scratch) / name for name in ("images", "same.onnx", "out.npz"))
        images.mkdir()
        write_images(images)
        x, y = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", CROP, CROP, 3])] for name in "xy")
        onnx.save(helper.make_model(helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "g", x, y)), model)
        errors = {}
        for by_pillow, flags in [(cropped, ["--resize", str(RESIZE)]), (boxed, ["--letterbox", "--bgr"])]:
            call(qat, "run", model, "--data", images, "--pixel-range", "0..255", *flags, "--out", out)
            for path, ours in zip(sorted(images.iterdir()), np.load(out)["y"], strict=True):
                theirs = by_pillow(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
                errors[f"{path.name} with {flags[0]}"] = np.abs(ours - theirs).mean()
    worst = max(errors, key=errors.__getitem__)
    print(f"{len(errors)} images; the worst, {worst}, differs by {errors[worst]:.2f} levels on average")
    sys.exit(0 if errors[worst] <= MEAN_LIMIT else 1)


if __name__ == "__main__":
    main()
