"""Takes a model of over 2 GiB through every command: python -m benches.check_large_model BIN_FOLDER WORK_FOLDER

It needs Linux, 12 GiB of memory and 15 GiB of disk. Holds when the export scores in onnxruntime what it scored here,
and qat-gen peaks below twice the float weights' size.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from tests.python.support.arrays import first
from tests.python.support.commands import Binaries
from tests.python.support.graphs import float_model
from tests.python.support.peer import outputs_of

WIDTH = 4096
LAYERS = 34
LAYER_BYTES = 4 * WIDTH * WIDTH


@dataclass
class Measurement:
    """What a command printed, and its peak memory as a multiple of the float weights."""

    stdout: bytes
    peak: float


def write_model(folder: Path) -> None:
    """Writes a chain of square MatMuls, one weight at a time so that this process stays small, and a batch."""
    random = np.random.default_rng(0)
    nodes = [helper.make_node("MatMul", [f"h{layer}", f"w{layer}"], [f"h{layer + 1}"]) for layer in range(LAYERS)]
    model = float_model("large", nodes, {"h0": ["n", WIDTH]}, {f"h{LAYERS}": ["n", WIDTH]}, {}, opset=21, ir_version=10)
    with open(folder / "float.data", "wb") as file:
        for layer in range(LAYERS):
            weight = onnx.TensorProto(name=f"w{layer}", data_type=onnx.TensorProto.FLOAT, dims=[WIDTH, WIDTH])
            weight.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", "float.data"), ("offset", file.tell()), ("length", LAYER_BYTES)):
                weight.external_data.add(key=key, value=str(value))
            model.graph.initializer.append(weight)
            file.write((random.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)).tobytes())
    onnx.save(model, folder / "float.onnx")
    inputs = random.standard_normal((4, WIDTH), np.float32)
    np.savez(folder / "d.npz", h0=inputs, target=np.zeros_like(inputs))


def measure(binaries: Binaries, folder: Path, line: str) -> Measurement:
    """Runs a command line in the folder, and prints its time and memory."""
    program, *words = line.split()
    start = time.monotonic()
    child = subprocess.Popen([binaries.folder / program, *words], cwd=folder, stdout=subprocess.PIPE)
    assert child.stdout is not None
    stdout = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, line
    peak = 1024 * usage.ru_maxrss / (LAYERS * LAYER_BYTES)
    print(f"{line}: {time.monotonic() - start:.0f} s, {peak:.2f} times the float weights", flush=True)
    return Measurement(stdout, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Binaries.at)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    write_model(args.folder)
    run = partial(measure, args.binaries, args.folder)

    run("qat quantize float.onnx --data d.npz --out int8.onnx")
    # It holds two models, so the limit is not for it.
    run("qat-gen int8.onnx --float-model float.onnx --out a --loss mse --optimizer sgd")
    holds = True
    losses = {}
    for source in ("int8", "float"):
        holds &= run(f"qat-gen {source}.onnx --out a --loss mse --optimizer sgd").peak < 2
        run("qat train a --data d.npz --steps 2 --lr 0.02 --overwrite")
        losses[source] = json.loads(run("qat eval a --data d.npz --json").stdout)["loss"]
        run(f"qat export a --out trained_{source}.onnx")

    # Last, because a child's peak starts at this process's.
    batch = dict(np.load(args.folder / "d.npz"))
    for source, ours in losses.items():
        output = first(outputs_of(args.folder / f"trained_{source}.onnx", batch, optimized=True))
        theirs = float(np.mean(output.astype(np.float64) ** 2))
        print(f"{source}: the loss is {ours:.5f} here, and {theirs:.5f} in onnxruntime")
        holds &= abs(ours / theirs - 1) < 1e-2
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()
