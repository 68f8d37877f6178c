"""Scores `qat finetune` in onnxruntime: python check_accuracy.py BIN_FOLDER FOLDER [CASE...] [--seeds N] [--flags=".."]

FOLDER comes from make_accuracy.py. Holds when each case's mean test accuracy reaches its floor. --flags adds to the
command, to measure what one method gives; such choices are judged by the held-back loss, never by the test set.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import numpy as np
from check_quantize import call, session

# The workload, the model, the data, the steps, the batch size, and the floor in percent.
CASES = {
    "w4a8": ("fashion", "w4a8.onnx", "train.npz", 940, 128, 91.2),
    "w4a4": ("fashion", "w4a4.onnx", "train.npz", 940, 128, 90.6),
    "unlabelled": ("fashion", "w4a4.onnx", "unlabelled.npz", 940, 128, 90.4),
    "sst2": ("sst2", "w4a4.onnx", "train.npz", 400, 16, 87.0),
}


def accuracy(model: Path, data: Path) -> float:
    engine, arrays = session(model), dict(np.load(data))
    labels = arrays.pop("labels")
    batches = ({name: array[at : at + 100] for name, array in arrays.items()} for at in range(0, len(labels), 100))
    return 100 * float(np.mean(np.concatenate([engine.run(None, feeds)[0].argmax(1) for feeds in batches]) == labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--flags", default="")
    args, holds = parser.parse_args(), True
    for case in args.cases:
        workload, model, data, steps, batch_size, floor = CASES[case]
        folder, scores, held_back, start = args.folder / workload, [], [], time.monotonic()
        command = [args.binaries / "qat", "finetune", folder / model, "--float-model", folder / "float.onnx"]
        command += ["--data", folder / data, "--steps", steps, "--batch-size", batch_size, *args.flags.split()]
        for seed in range(args.seeds):
            with tempfile.TemporaryDirectory() as scratch:
                out = Path(scratch) / "out.onnx"
                outcome = json.loads(call(*command, "--seed", seed, "--out", out, "--json"))
                held_back.append(outcome["trained"]["evaluation"])
                scores.append(accuracy(out, folder / "test.npz"))
        share = 100 * mean(result["accuracy"] or result.get("agreement", 0) for result in held_back)
        print(
            f"{case} {args.flags}: held-back loss {mean(result['loss'] for result in held_back):.4f} and {share:.2f}%; "
            f"test {mean(scores):.2f}% ({' '.join(f'{score:.2f}' for score in scores)}), floor {floor}; "
            f"{(time.monotonic() - start) / args.seeds:.0f} s a run",
            flush=True,
        )
        holds &= mean(scores) >= floor
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()
