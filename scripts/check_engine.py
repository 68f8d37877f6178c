"""Checks that our files compute in onnxruntime what they compute here: python check_engine.py BIN_FOLDER [--all]

Small float models go through `qat quantize` and `qat finetune`, and so do QDQ models as other tools write them. Each
result must be valid ONNX, load under onnxruntime's default session options, and come within 1% of `qat run`. Those with
8 bits on both sides run once more under valgrind, whose CPU has AVX2 and no VNNI.

Without --all, it takes one model for each of the optimizer's known faults. --all takes every pair of types.
"""

import argparse
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from check_quantize import call, session
from engine_models import Example, examples, quantized_elsewhere
from numpy.typing import NDArray

TOLERANCE = 0.01
INTEGERS = ("int8", "uint8", "int4", "uint4", "int16", "uint16")
PAIRS = [
    *(
        pair
        for pair in itertools.product([*INTEGERS, "none"], repeat=2)
        if pair not in [("uint8", "int8"), ("none",) * 2]
    ),
    *[("float8e4m3fn", "float8e4m3fn"), ("float8e4m3fn", "none"), ("none", "float8e4m3fn")],
]
TRAINING = "--steps 4 --lr 1e-3 --keep-best=false"

# A job's name is its model, its float type, and its command.
QUICK = re.compile(
    r"(convolutions|gemms|dense_layers|static_sequence|attention) float32 quantize --weights int8 --activations u?int8$"
    r"|(convolutions|dense_layers|Relu6|max_plain) float32 quantize --weights int8 --activations uint4$"
    r"|(convolutions|dense_layers) float32 quantize --weights (int16|none) --activations uint8$"
    r"|outliers float32 quantize --weights u?int[48] --activations none( --block-size 16)?$"
    r"|attention float32 quantize --weights int8 --activations uint8 --block-size 16$"
    r"|(Softmax|average_(plain|with_pads_ceil|dilated)) float32 quantize --weights int8 --activations uint8$"
    r"|(static_sequence float32 brought int8|moved_output float32 quantize --weights int8 --activations int8)"
    r"|dense_layers_of_opset_10 float32 quantize --weights int8 --activations uint8 --per-tensor"
    r"|(dense_layers|Concat|opset_10) float16 quantize --weights int8 --activations uint8$"
    r"|(convolutions|dense_layers|outliers) float32 finetune"
    r"|(convolutions|dense_layers|attention|Softmax|Identity|max_plain) float32 brought (uint8|uint4)"
)

WITHOUT_VNNI = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
for folder in sys.argv[1:]:
    engine = onnxruntime.InferenceSession(folder + "/out.onnx", options)
    numpy.save(folder + "/without_vnni.npy", engine.run(None, dict(numpy.load(folder + "/data.npz")))[0])
"""


@dataclass
class Job:
    example: Example
    command: str
    flags: str
    # The types of the activations and weights, if another tool quantizes the model first.
    brought: tuple[str, str] | None = None

    @property
    def name(self) -> str:
        work = f"brought {' '.join(self.brought)}" if self.brought else f"{self.command} {self.flags}"
        return f"{self.example.name} {self.example.x.dtype} {work}".strip()


def jobs() -> Iterator[Job]:
    for example in itertools.chain(examples(np.float32), examples(np.float16)):
        granularities = ("", "--per-tensor", "--block-size 16") if example.tries_every_weight else ("",)
        for (weights, activations), granularity in itertools.product(PAIRS, granularities):
            is_wanted = example.tries_every_weight or weights == "int8" or weights == activations
            if is_wanted and (weights != "none" or not granularity):
                yield Job(example, "quantize", f"--weights {weights} --activations {activations} {granularity}")
        if example.tries_every_weight:
            for flags in ("", "--weights int4 --activations uint4", "--block-size 16"):
                yield Job(example, "finetune", flags)
        for types in (("uint8", "int8"), ("int8", "int8"), ("uint4", "int8"), ("uint4", "int4"), ("uint16", "int8")):
            if example.model.opset_import[0].version >= 13:
                yield Job(example, "finetune", "", types)


def distance(actual: NDArray[Any], expected: NDArray[Any], average: Callable[[Any], Any] = np.mean) -> float:
    """Averages the samples' squared errors, relative to how much the output varies among them."""
    expected = expected.astype(np.float64).reshape(len(expected), -1)
    errors = np.square(actual.reshape(expected.shape) - expected).sum(1)
    return float(np.sqrt(average(errors) / expected.var(0).sum()))


def check(qat: Path, job: Job, folder: Path) -> None:
    source, data, out = folder / "float.onnx", folder / "data.npz", folder / "out.onnx"
    folder.mkdir()
    onnx.save(job.example.model, source)
    np.savez(data, x=job.example.x)
    flags = f"{job.flags} {TRAINING * (job.command == 'finetune')} --strict --threads 1".split()
    if job.brought:
        flags += ["--float-model", str(source)]
        onnx.save(quantized_elsewhere(job.example, *job.brought), source := folder / "brought.onnx")
    call(qat, job.command, source, "--data", data, "--out", out, *flags)
    onnx.checker.check_model(out, full_check=True)
    call(qat, "run", out, "--data", data, "--out", folder / "ours.npz", "--threads", 1)
    compare(job, folder, session(out).run(None, {"x": job.example.x})[0])


def compare(job: Job, folder: Path, theirs: NDArray[Any]) -> None:
    ours = np.load(folder / "ours.npz")["y"]
    gap, allowed = distance(theirs, ours), TOLERANCE
    if job.example.x.dtype == np.float16:
        # We compute in float32, so a value near a tie can take the other level, with or without optimizations. That
        # strikes samples at random, where a fault of the optimizer strikes all.
        literal = session(folder / "out.onnx", optimized=False).run(None, {"x": job.example.x})[0]
        gap, allowed = distance(theirs, ours, np.median), TOLERANCE + distance(literal, ours, np.median)
    assert gap <= allowed, f"onnxruntime is {gap:.1%} from `qat run`"


def has_byte_layers(job: Job) -> bool:
    if job.brought:
        return job.brought[0] in ("int8", "uint8")
    return (
        job.example.tries_every_weight
        and re.fullmatch("(--weights int8 --activations u?int8 .*)?", job.flags) is not None
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--only", type=re.compile, help="a pattern for the names of the jobs")
    args = parser.parse_args()
    ort.set_default_logger_severity(4)
    chosen = [job for job in jobs() if args.all or (args.only or QUICK).match(job.name)]

    def passes(job: Job, folder: Path, without_vnni: bool = False) -> bool:
        try:
            if without_vnni:
                compare(job, folder, np.load(folder / "without_vnni.npy"))
            else:
                check(args.binaries / "qat", job, folder)
        except Exception as error:
            print(f"{job.name}{' without VNNI' * without_vnni}: {' '.join(str(error).split())[-300:]}", flush=True)
            return False
        return True

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        folders = [Path(scratch, str(number)) for number in range(len(chosen))]
        results = list(pool.map(passes, chosen, folders))
        again = [(job, folder) for job, folder, ok in zip(chosen, folders, results) if ok and has_byte_layers(job)]
        if again:
            call("valgrind", "-q", "--tool=none", sys.executable, "-c", WITHOUT_VNNI, *(folder for _, folder in again))
        results += [passes(job, folder, without_vnni=True) for job, folder in again]
    print(f"{sum(results)} passed, {results.count(False)} failed; {len(again)} of these ran under valgrind")
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()
