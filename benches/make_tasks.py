"""Writes the workloads without labels: python -m benches.make_tasks FOLDER [--mnist IDX_FOLDER] [--sst2 TSV_FOLDER]

Each is FOLDER/NAME/{float.onnx, train.npz, test.npz}, and its training data as raw files. `detector` needs the full
MNIST. `embedding` needs SST-2's train.tsv and dev.tsv, with lines of a sentence, a tab and a label, and downloads
all-MiniLM-L6-v2.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tests.python.support.mnist import idx_paths, read_idx
from tests.python.support.paths import ARTIFACTS

DETECTOR = ARTIFACTS / "detector/float.onnx"


def scenes(mnist: Path, split: str, count: int) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Returns 96 × 96 pictures of four digits in two sizes, and each digit's box, in thousandths, and class."""
    digits, labels = map(read_idx, idx_paths(mnist, split))
    random = np.random.default_rng(0)
    images = random.integers(0, 60, (count, 1, 96, 96), np.uint8)
    boxes = np.zeros((count, 4, 5), np.float32)
    for scene, corner in np.ndindex(count, 4):
        index = random.integers(len(digits))
        size = random.choice([28, 42])
        rows = np.arange(size) * 28 // size
        digit = digits[index][rows][:, rows]
        left, top = 48 * np.array(divmod(corner, 2)) + random.integers(0, 49 - size, 2)
        patch = images[scene, 0, top : top + size, left : left + size]
        np.maximum(patch, digit, out=patch)
        ys, xs = np.nonzero(digit > 64)
        centre = left + (xs.min() + xs.max() + 1) / 2, top + (ys.min() + ys.max() + 1) / 2
        boxes[scene, corner] = *centre, np.ptp(xs) + 1, np.ptp(ys) + 1, labels[index]
    boxes[..., :4] *= 1000 / 96
    return images, boxes


def make_detector(folder: Path, mnist: Path) -> None:
    (folder / "scenes").mkdir(parents=True, exist_ok=True)
    shutil.copy(DETECTOR, folder / "float.onnx")
    images, _ = scenes(mnist, "train", 4000)
    np.savez(folder / "train.npz", images=images / np.float32(255))
    for number, image in enumerate(images):
        Image.fromarray(image[0]).save(folder / f"scenes/{number:04}.png")
    images, boxes = scenes(mnist, "t10k", 1000)
    np.savez(folder / "test.npz", images=images / np.float32(255), boxes=boxes)


def make_embedding(folder: Path, sst2: Path) -> None:
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    folder.mkdir(parents=True, exist_ok=True)
    for source, name in (("onnx/model.onnx", "float.onnx"), ("tokenizer.json", "tokenizer.json")):
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", source), folder / name)
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    for split, stem in (("test", "dev"), ("train", "train")):
        texts = [line.rsplit("\t", 1)[0] for line in (sst2 / f"{stem}.tsv").read_text().splitlines()]
        (folder / f"{split}.txt").write_text("\n".join(texts))
        encoded = tokenizer(texts, padding="max_length", truncation=True, max_length=48, return_tensors="np")
        np.savez(folder / f"{split}.npz", **{name: array.astype(np.int64) for name, array in encoded.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mnist", type=Path)
    parser.add_argument("--sst2", type=Path)
    args = parser.parse_args()
    if args.mnist:
        make_detector(args.folder / "detector", args.mnist)
    if args.sst2:
        make_embedding(args.folder / "embedding", args.sst2)


if __name__ == "__main__":
    main()
