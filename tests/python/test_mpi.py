"""Trains on several ranks of this machine.

The binaries need the features `mpi` and `ndarray`, and Open MPI's mpirun must be on the path. Any number of ranks must
end with one process's weights, an error or a kill must end them all, and `--resume` must go on.
"""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from safetensors.numpy import load_file

from tests.python.support.graphs import float_model
from tests.python.support.mpi import MPIRUN, launcher

TOLERANCE = 1e-4
TIMEOUT = 300
# These make batches of 7, 7, 7 and 2, so that no count of ranks divides them and some ranks have nothing in the last.
SAMPLES = 23
BATCH_SIZE = 7
CLASSES = 5
SGD = "--optimizer sgd --momentum 0.5 --learn-scales --learn-zero-points --max-grad-norm 1"
# A sample's shape, and each layer's operator and weight shape. The wide model has gradients for several buckets.
MODELS = {
    "mlp": ([20], [("Gemm", [20, 32]), ("Gemm", [32, CLASSES])]),
    "cnn": ([3, 8, 8], [("Conv", [8, 3, 3, 3]), ("Conv", [8, 8, 3, 3]), ("Gemm", [128, CLASSES])]),
    "wide": ([1024], [("Gemm", [1024, 1100]), ("Gemm", [1100, 1024]), ("Gemm", [1024, CLASSES])]),
}

pytestmark = pytest.mark.mpi


@pytest.fixture(autouse=True)
def short_commands(binaries, tmp_path, monkeypatch):
    """Puts the binaries on the path and enters the test's folder, so that a command is a plain line."""
    monkeypatch.setenv("PATH", str(binaries.folder), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


def run_words(words):
    return subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT)


def run_on(ranks, line):
    """Runs a command line on this many ranks, and asserts that it succeeds."""
    done = run_words(launcher(ranks) + line.split())
    assert done.returncode == 0, done.stderr
    return done


def run_each(*lines):
    """Runs a job in which each rank has its own command line."""
    return run_words(MPIRUN + " : ".join(f"-n 1 {line}" for line in lines).split())


def make_case(name):
    """Writes NAME.onnx, NAME.qdq.onnx, NAME.npz and the artifact folder NAME."""
    sample_shape, layers = MODELS[name]
    random = np.random.default_rng(0)
    nodes = []
    constants = {}

    def append(operator, output, *weights):
        source = nodes[-1].output[0] if nodes else "x"
        nodes.append(helper.make_node(operator, [source, *weights], [output]))

    for index, (operator, shape) in enumerate(layers):
        fan_in = shape[0] if operator == "Gemm" else 9 * shape[1]
        channels = shape[1] if operator == "Gemm" else shape[0]
        constants[f"w{index}"] = random.normal(0, fan_in**-0.5, shape).astype(np.float32)
        constants[f"b{index}"] = np.ones(channels, np.float32)
        if operator == "Gemm":
            append("Flatten", f"flat{index}")
        append(operator, f"layer{index}", f"w{index}", f"b{index}")
        if index + 1 < len(layers):
            append("Relu", f"relu{index}")
    logits = {nodes[-1].output[0]: ["batch", CLASSES]}
    onnx.save(float_model(name, nodes, {"x": ["batch", *sample_shape]}, logits, constants), f"{name}.onnx")

    labels = random.integers(0, CLASSES, SAMPLES)
    # Ignored labels give the ranks' shares unequal weights.
    labels[[0, 1, 2, 3, 9]] = -100
    np.savez(f"{name}.npz", x=random.normal(size=[SAMPLES, *sample_shape]).astype(np.float32), labels=labels)
    run_on(1, f"qat quantize {name}.onnx --data {name}.npz --out {name}.qdq.onnx")
    run_on(1, f"qat-gen {name}.qdq.onnx --float-model {name}.onnx --out {name} {SGD}")


def training(name, flags="", data=None):
    """Returns the command line that trains a case, by default on its own data."""
    return f"qat train {name} --data {data or name}.npz --batch-size {BATCH_SIZE} --no-shuffle {flags}"


def distance(ours, theirs):
    """Returns the greatest difference between two checkpoints, momentum aside."""
    names = (name for name in theirs if not name.endswith("_momentum"))
    return max(float(np.abs(ours[name].astype(float) - theirs[name]).max()) for name in names)


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        *((name, ranks, "") for name in ("mlp", "cnn") for ranks in (2, 3, 4)),
        ("cnn", 2, "--accumulate 2 --class-weights balanced"),
        ("wide", 3, ""),
    ],
)
def test_ranks_take_the_steps_of_one_process(name, ranks, flags):
    make_case(name)
    schedule = "--steps 4 --lr 0.02 --schedule constant"
    command = training(name, f"{schedule} --overwrite --eval-data {name}.npz --metrics log {flags}")

    def train(ranks):
        assert run_on(ranks, command).stdout.count("Trained for") == 1, "only one rank may print"
        log = [json.loads(line) for line in Path("log").read_text().splitlines()]
        return load_file(f"{name}/trained.safetensors"), log

    expected_weights, expected_log = train(1)
    assert distance(expected_weights, load_file(f"{name}/checkpoint.safetensors")) > 20 * TOLERANCE
    weights, log = train(ranks)
    assert distance(weights, expected_weights) <= TOLERANCE
    for line, expected in zip(log, expected_log, strict=True):
        for key, value in expected.items():
            assert abs(line[key] - value) < 1e-3, key


@pytest.mark.parametrize(("name", "flags"), [("cnn", "--accumulate 2"), ("wide", "")])
def test_ranks_on_gpus_end_as_one_process_does(name, flags):
    """The kit of benches/gpu runs this on CUDA, where the ranks must use NCCL."""
    device = os.environ.get("QAT_DEVICE", "cpu")
    if not device.startswith(("cuda", "wgpu")):
        pytest.skip("QAT_DEVICE names no GPU")
    make_case(name)
    # Three epochs, so that each shape is replayed.
    command = training(name, f"--steps 12 --lr 0.005 --schedule constant --precision f32 --overwrite {flags}")
    run_on(1, command)
    expected = load_file(f"{name}/trained.safetensors")
    assert distance(expected, load_file(f"{name}/checkpoint.safetensors")) > 10 * TOLERANCE
    assert "cannot use NCCL" not in run_on(2, command).stderr
    assert distance(load_file(f"{name}/trained.safetensors"), expected) <= TOLERANCE


def signal_last_rank(command, checkpoint, how):
    """Starts two ranks, and signals the second once the run has been saved anew. Returns the job's standard error."""
    before = checkpoint.read_bytes() if checkpoint.exists() else None
    record_pid = ["sh", "-c", 'echo $$ > pid$OMPI_COMM_WORLD_RANK; exec "$@"', "sh"]
    job = subprocess.Popen(launcher(2) + record_pid + command.split(), stderr=subprocess.PIPE, text=True)
    deadline = time.monotonic() + TIMEOUT
    while not checkpoint.exists() or checkpoint.read_bytes() == before:
        assert job.poll() is None and time.monotonic() < deadline, "the job saved nothing"
        time.sleep(0.01)
    os.kill(int(Path("pid1").read_text()), how)
    _, stderr = job.communicate(timeout=TIMEOUT)
    assert job.returncode != 0, "the job ended well, though a rank was ended"
    return stderr


@pytest.mark.parametrize("ranks", [2, 3, 1])
def test_a_run_killed_on_two_ranks_resumes(ranks):
    make_case("mlp")
    checkpoint = Path("mlp/trained.safetensors")
    command = training("mlp", "--steps 1500 --lr 0.001 --save-every 20 --resume")
    signal_last_rank(command, checkpoint, signal.SIGKILL)
    assert signal_last_rank(command, checkpoint, signal.SIGTERM).count("error: stopped after step") == 1
    done = run_on(ranks, command)
    assert "resuming after step" in done.stderr
    assert "Trained for 1,500 steps" in done.stdout

    # Another count of ranks sums in another order, so only the same count repeats a calm run.
    if ranks == 2:
        resumed = load_file(checkpoint)
        run_on(2, command.replace("--resume", "--overwrite"))
        for name, calm in load_file(checkpoint).items():
            assert np.array_equal(resumed[name], calm), name


# The command lines of rank 0 and rank 1, and what the error must say.
ERRORS = {
    "bad_label": (training("mlp", data="label"), training("mlp", data="label"), ["sample 13", "the label 77"]),
    "nan": (training("mlp", data="nan"), training("mlp", data="nan"), ["sample 6 of 'x'", "the loss is NaN"]),
    "absent_data": (training("mlp"), training("mlp", data="absent"), ["rank 1: ", "absent.npz"]),
    "other_data": (training("mlp"), training("mlp", data="other"), ["--data is 23 samples", "on rank 1"]),
    "other_device": (
        training("mlp"),
        training("mlp", "--device ndarray"),
        ["the device is cpu on rank 0, but burn-ndarray on rank 1"],
    ),
    "other_rate": (training("mlp"), training("mlp", "--lr 0.5"), ["--lr is 0.0001 on rank 0, but 0.5 on rank 1"]),
    "other_model": (training("mlp"), training("cnn"), ["on rank 1"]),
    "unwritable_log": (training("mlp", "--metrics absent/log"), training("mlp"), ["rank 0: ", "absent/log"]),
}


@pytest.mark.parametrize(("first", "second", "phrases"), ERRORS.values(), ids=ERRORS)
def test_an_error_on_one_rank_ends_all_and_is_told_once(first, second, phrases):
    make_case("mlp")
    make_case("cnn")
    x = np.load("mlp.npz")["x"]
    labels = np.load("mlp.npz")["labels"]
    np.savez("label.npz", x=x, labels=np.where(np.arange(SAMPLES) == 13, 77, labels))
    np.savez("nan.npz", x=np.where(np.arange(SAMPLES)[:, None] == 6, np.nan, x), labels=labels)
    np.savez("other.npz", x=-x, labels=labels)
    run_on(1, training("mlp", "--steps 4"))
    checkpoint = Path("mlp/trained.safetensors")
    saved = checkpoint.read_bytes()

    done = run_each(f"{first} --overwrite", f"{second} --overwrite")
    assert done.returncode != 0
    assert done.stderr.count("error: ") == 1, done.stderr
    for phrase in phrases:
        assert phrase in done.stderr
    assert checkpoint.read_bytes() == saved


@pytest.mark.parametrize(
    "command", ["quantize mlp.onnx --out q.onnx", "run mlp.onnx --out y.npz", "report mlp --out r.html"]
)
def test_a_command_for_one_process_does_not_start_mpi(command):
    make_case("mlp")
    run_on(1, training("mlp", "--steps 4"))
    # MPI would wait for the last rank, which never starts it.
    done = run_each(f"qat {command} --data mlp.npz", "qat devices", "true")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("flags", ["--metric auc", "--metric cosine --float-model cnn.onnx --loss distill"])
def test_ranks_score_as_one_process_does(flags):
    make_case("cnn")
    command = f"qat eval cnn.qdq.onnx --data cnn.npz --json --batch-size 40 {flags}"
    alone = json.loads(run_on(1, command).stdout)
    shared = json.loads(run_on(3, command).stdout)
    for key in ("loss", "value", "accuracy"):
        assert abs(alone[key] - shared[key]) < 1e-5, key


def test_ranks_finetune_as_one_process_does():
    make_case("cnn")
    command = "qat finetune cnn.onnx --data cnn.npz --eval-data cnn.npz --weights int4 --steps 30 --out tuned --json"
    alone = json.loads(run_on(1, command).stdout)
    shared = json.loads(run_on(3, command).stdout)
    start = shared["quantized"]["evaluation"]["loss"]
    end = shared["trained"]["evaluation"]["loss"]
    expected = alone["trained"]["evaluation"]["loss"]
    assert abs(end - expected) < 0.1 * (start - expected)
    assert not Path("tuned.qat-run").exists()
