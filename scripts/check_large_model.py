"""Takes a model of over 2 GiB through every command: python check_large_model.py BIN_FOLDER WORK_FOLDER

It needs Linux, 12 GiB of memory and 15 GiB of disk, so it is not in CI. Holds when the export scores in onnxruntime
what it scored here, and qat-gen peaks below twice the float weights' size.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
from check_quantize import run
from onnx import helper

WIDTH, LAYERS = 4096, 34
FLOAT_BYTES = 4 * WIDTH * WIDTH * LAYERS


def write_model(folder: Path) -> None:
    random, nodes, weights = np.random.default_rng(0), [], []
    with open(folder / "float.data", "wb") as file:
        for layer in range(LAYERS):
            weight = onnx.TensorProto(name=f"w{layer}", data_type=onnx.TensorProto.FLOAT, dims=[WIDTH, WIDTH])
            weight.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", "float.data"), ("offset", file.tell()), ("length", 4 * WIDTH * WIDTH)):
                weight.external_data.add(key=key, value=str(value))
            file.write((random.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)).tobytes())
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"h{layer}", weight.name], [f"h{layer + 1}"]))
    ends = ([helper.make_tensor_value_info(f"h{at}", onnx.TensorProto.FLOAT, ["n", WIDTH])] for at in (0, LAYERS))
    graph = helper.make_graph(nodes, "large", next(ends), next(ends), weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), folder / "float.onnx"
    )
    np.savez(
        folder / "d.npz", h0=random.standard_normal((4, WIDTH), np.float32), target=np.zeros((4, WIDTH), np.float32)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("folder", type=Path)
    args, holds = parser.parse_args(), True
    args.folder.mkdir(parents=True, exist_ok=True)
    write_model(args.folder)

    def measured(line: str) -> tuple[float, bytes]:
        """Returns the peak memory as a multiple of the float weights, and stdout."""
        (program, *words), start = line.split(), time.monotonic()
        child = subprocess.Popen([args.binaries.resolve() / program, *words], cwd=args.folder, stdout=subprocess.PIPE)
        output = child.stdout.read() if child.stdout else b""
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0, line
        peak = 1024 * usage.ru_maxrss / FLOAT_BYTES
        print(f"{line}: {time.monotonic() - start:.0f} s, {peak:.2f} times the float weights", flush=True)
        return peak, output

    measured("qat quantize float.onnx --data d.npz --out int8.onnx")
    # It holds two models, so the limit is not for it.
    measured("qat-gen int8.onnx --float-model float.onnx --out a --loss mse --optimizer sgd")
    losses = {}
    for source in ("int8", "float"):
        holds &= measured(f"qat-gen {source}.onnx --out a --loss mse --optimizer sgd")[0] < 2
        measured("qat train a --data d.npz --steps 2 --lr 0.02 --overwrite")
        losses[source] = json.loads(measured("qat eval a --data d.npz --json")[1])["loss"]
        measured(f"qat export a --out trained_{source}.onnx")
    # Last, because a child's peak starts at this process's.
    for source, ours in losses.items():
        theirs = float(np.mean(run(args.folder / f"trained_{source}.onnx", args.folder / "d.npz") ** 2))
        print(f"{source}: the loss is {ours:.5f} here, and {theirs:.5f} in onnxruntime")
        holds &= abs(ours / theirs - 1) < 1e-2
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()
