"""Checks that our files compute in onnxruntime what they compute here.

Small float models go through `qat quantize` and `qat finetune`, and so do QDQ models as other tools write them. Each
result must be valid ONNX, load under onnxruntime's default settings, and come within 1% of `qat run`. Those with 8 bits
on both sides run once more under valgrind, whose CPU has AVX2 and no VNNI.

The default is one model for each of the optimizer's known faults. The tests marked slow take every pair of types.
"""

import functools
import itertools
import re
import sys
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from tests.python.support.arrays import first
from tests.python.support.commands import run
from tests.python.support.engine_models import Example, examples, quantized_elsewhere
from tests.python.support.peer import outputs_of

TOLERANCE = 0.01
TYPES = ("int8", "uint8", "int4", "uint4", "int16", "uint16", "none")
# The types of the weights and the activations that `qat quantize` is asked for.
PAIRS = [
    *(pair for pair in itertools.product(TYPES, repeat=2) if pair not in [("uint8", "int8"), ("none", "none")]),
    ("float8e4m3fn", "float8e4m3fn"),
    ("float8e4m3fn", "none"),
    ("none", "float8e4m3fn"),
]
# The types of the activations and the weights in the models that another tool has quantized.
BROUGHT_PAIRS = [("uint8", "int8"), ("int8", "int8"), ("uint4", "int8"), ("uint4", "int4"), ("uint16", "int8")]
TRAINING = ["--steps", "4", "--lr", "1e-3", "--keep-best=false"]

# Matches the names of the jobs that are not marked slow.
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

# The program that valgrind runs, on the folders of jobs.
WITHOUT_VNNI = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
for folder in sys.argv[1:]:
    engine = onnxruntime.InferenceSession(folder + "/out.onnx", options)
    numpy.save(folder + "/without_vnni.npy", engine.run(None, dict(numpy.load(folder + "/data.npz")))[0])
"""


@dataclass(eq=False)
class Job:
    """A model, and the command that writes a file from it."""

    example: Example
    command: str
    flags: str
    # The types of the activations and weights, if another tool quantizes the model first.
    brought: tuple[str, str] | None = None

    @property
    def name(self):
        """The model, its float type, and the command."""
        work = f"brought {' '.join(self.brought)}" if self.brought else f"{self.command} {self.flags}"
        return f"{self.example.name} {self.example.x.dtype} {work}".strip()

    @property
    def has_byte_layers(self):
        """Whether onnxruntime multiplies bytes by bytes, which can saturate without VNNI."""
        if self.brought:
            return self.brought[0] in ("int8", "uint8")
        asks_for_bytes = re.fullmatch("(--weights int8 --activations u?int8 .*)?", self.flags) is not None
        return self.example.tries_every_weight and asks_for_bytes


def jobs_of(example):
    granularities = ("", "--per-tensor", "--block-size 16") if example.tries_every_weight else ("",)
    for (weights, activations), granularity in itertools.product(PAIRS, granularities):
        is_wanted = example.tries_every_weight or weights == "int8" or weights == activations
        if is_wanted and (weights != "none" or not granularity):
            yield Job(example, "quantize", f"--weights {weights} --activations {activations} {granularity}")
    if example.tries_every_weight:
        for flags in ("", "--weights int4 --activations uint4", "--block-size 16"):
            yield Job(example, "finetune", flags)
    if example.model.opset_import[0].version >= 13:
        for types in BROUGHT_PAIRS:
            yield Job(example, "finetune", "", types)


JOBS = [job for dtype in (np.float32, np.float16) for example in examples(dtype) for job in jobs_of(example)]


def parameters(jobs):
    return [pytest.param(job, id=job.name, marks=[] if QUICK.match(job.name) else [pytest.mark.slow]) for job in jobs]


@pytest.fixture(scope="module")
def folder_of(binaries, tmp_path_factory):
    """A function that does a job once, and returns the folder with its out.onnx and with `qat run`'s ours.npz."""

    @functools.cache
    def do(job):
        folder = tmp_path_factory.mktemp("job")
        onnx.save(job.example.model, folder / "float.onnx")
        np.savez(folder / "data.npz", x=job.example.x)
        words = [job.command, *job.flags.split(), "--strict"]
        if job.command == "finetune":
            words += TRAINING
        if job.brought:
            onnx.save(quantized_elsewhere(job.example, *job.brought), folder / "brought.onnx")
            words += ["brought.onnx", "--float-model", "float.onnx"]
        else:
            words += ["float.onnx"]
        binaries.qat(*words, "--data", "data.npz", "--out", "out.onnx", "--threads", 1, cwd=folder)
        binaries.qat("run", "out.onnx", "--data", "data.npz", "--out", "ours.npz", "--threads", 1, cwd=folder)
        return folder

    return do


@pytest.fixture(scope="module")
def outputs_without_vnni(request, folder_of):
    """onnxruntime's output under valgrind, for each selected job. One process runs them all, as it is slow to start."""
    selected = [item for item in request.session.items if "outputs_without_vnni" in item.fixturenames]
    jobs = [item.callspec.params["job"] for item in selected]
    run("valgrind", "-q", "--tool=none", sys.executable, "-c", WITHOUT_VNNI, *map(folder_of, jobs))
    return {job: np.load(folder_of(job) / "without_vnni.npy") for job in jobs}


def distance(actual, expected, average=np.mean):
    """Averages the samples' squared errors, relative to how much the output varies among them."""
    expected = expected.astype(np.float64).reshape(len(expected), -1)
    errors = np.square(actual.reshape(expected.shape) - expected).sum(1)
    return float(np.sqrt(average(errors) / expected.var(0).sum()))


def assert_near_ours(theirs, job, folder):
    ours = np.load(folder / "ours.npz")["y"]
    if job.example.x.dtype == np.float16:
        # We compute in float32, so a value near a tie can take the other level, with or without optimizations. That
        # strikes samples at random, where a fault of the optimizer strikes all.
        literal = first(outputs_of(folder / "out.onnx", {"x": job.example.x}, optimized=False))
        assert distance(theirs, ours, np.median) <= TOLERANCE + distance(literal, ours, np.median)
    else:
        assert distance(theirs, ours) <= TOLERANCE


@pytest.mark.parametrize("job", parameters(JOBS))
def test_default_settings_compute_what_we_do(folder_of, job):
    folder = folder_of(job)
    onnx.checker.check_model(folder / "out.onnx", full_check=True)
    theirs = first(outputs_of(folder / "out.onnx", {"x": job.example.x}, optimized=True))
    assert_near_ours(theirs, job, folder)


@pytest.mark.xdist_group("valgrind")
@pytest.mark.parametrize("job", parameters(job for job in JOBS if job.has_byte_layers))
def test_a_cpu_without_vnni_computes_what_we_do(folder_of, outputs_without_vnni, job):
    assert_near_ours(outputs_without_vnni[job], job, folder_of(job))
