"""Checks training on several ranks of this machine: python check_mpi.py BIN_FOLDER [--speed WORKLOAD]

The binaries need the features `mpi` and `ndarray`, and Open MPI's mpirun must be on the path. Any number of ranks must end with one
process's weights, an error or a kill must end them all, and --resume must go on. With --speed, a workload of
make_benchmarks.py is timed instead, on one rank and on two, each with one thread.
"""

import argparse
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
TOLERANCE, LEAST_SPEEDUP, TIME_LIMIT = 1e-4, 1.7, 300
# Batches of 7, 7, 7 and 2, so that no count of ranks divides them and some ranks have nothing in the last.
SAMPLES, BATCH, CLASSES = 23, 7, 5
SGD = "--optimizer sgd --momentum 0.5 --learn-scales --learn-zero-points --max-grad-norm 1"
# Each layer's operator and weight. The wide one has gradients for several buckets.
MODELS = {
    "mlp": ([20], [("Gemm", [20, 32]), ("Gemm", [32, CLASSES])]),
    "cnn": ([3, 8, 8], [("Conv", [8, 3, 3, 3]), ("Conv", [8, 8, 3, 3]), ("Gemm", [128, CLASSES])]),
    "wide": ([1024], [("Gemm", [1024, 1100]), ("Gemm", [1100, 1024]), ("Gemm", [1024, CLASSES])]),
}
Weights = dict[str, NDArray[np.float32]]


def launched(ranks: int, words: Sequence[object]) -> list[str]:
    return [*MPIRUN, "-n", str(ranks)] * (ranks > 1) + " ".join(map(str, words)).split()


def call(ranks: int, *words: object, succeeds: bool = True) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(launched(ranks, words), capture_output=True, text=True, timeout=TIME_LIMIT)
    assert (done.returncode == 0) == succeeds, f"{done.args} exited {done.returncode}: {done.stderr[-1500:]}"
    return done


def make_case(name: str) -> None:
    """Writes NAME.onnx and NAME.npz, and the artifact folder NAME."""
    (shape, layers), random = MODELS[name], np.random.default_rng(0)
    nodes, constants, value = [], [], "x"
    for at, (operator, sizes) in enumerate(layers):
        fan_in, outputs = (sizes[0], sizes[1]) if operator == "Gemm" else (9 * sizes[1], sizes[0])
        for constant, values in {f"w{at}": random.normal(0, fan_in**-0.5, sizes), f"b{at}": np.ones(outputs)}.items():
            constants.append(numpy_helper.from_array(values.astype(np.float32), constant))
        if operator == "Gemm":
            nodes.append(helper.make_node("Flatten", [value], [value := f"flat{at}"]))
        nodes.append(helper.make_node(operator, [value, f"w{at}", f"b{at}"], [value := f"layer{at}"]))
        if at + 1 < len(layers):
            nodes.append(helper.make_node("Relu", [value], [value := f"relu{at}"]))
    source = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *shape])
    logits = helper.make_tensor_value_info(value, TensorProto.FLOAT, ["batch", CLASSES])
    graph = helper.make_graph(nodes, name, [source], [logits], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), f"{name}.onnx")
    labels = random.integers(0, CLASSES, SAMPLES)
    labels[[0, 1, 2, 3, 9]] = -100
    np.savez(f"{name}.npz", x=random.normal(size=[SAMPLES, *shape]).astype(np.float32), labels=labels)
    call(1, f"qat quantize {name}.onnx --data {name}.npz --out {name}.qdq.onnx")
    call(1, f"qat-gen {name}.qdq.onnx --float-model {name}.onnx --out {name} {SGD}")


def training(name: str, flags: str) -> str:
    return f"qat train {name} --data {name}.npz --batch-size {BATCH} --no-shuffle {flags}"


def distance(ours: Weights, theirs: Weights) -> float:
    names = (name for name in theirs if not name.endswith("_momentum"))
    return max(float(np.abs(ours[name].astype(float) - theirs[name]).max()) for name in names)


def check_same_step(name: str, counts: Sequence[int], flags: str = "") -> None:
    def train(ranks: int) -> tuple[Weights, list[dict[str, float]]]:
        own = f"--steps 4 --lr 0.02 --schedule constant --overwrite --eval-data {name}.npz --metrics log {flags}"
        assert call(ranks, training(name, own)).stdout.count("Trained for") == 1, "several ranks have printed"
        lines = [json.loads(line) for line in Path("log").read_text().splitlines()]
        return load_file(f"{name}/trained.safetensors"), lines

    alone, expected_lines = train(1)
    moved = distance(alone, load_file(f"{name}/checkpoint.safetensors"))
    assert moved > 20 * TOLERANCE, f"{name}: the weights moved by only {moved}"
    for ranks in counts:
        weights, lines = train(ranks)
        apart = distance(weights, alone)
        print(f"{name} {flags}: {ranks} ranks end {apart:.1e} from one process, after a move of {moved:.1e}")
        assert apart <= TOLERANCE
        for line, expected in zip(lines, expected_lines, strict=True):
            assert all(abs(line[key] - value) < 1e-3 for key, value in expected.items()), f"{line} is not {expected}"


def end_rank(command: str, ranks: int, how: signal.Signals) -> str:
    """Sends the signal to the last rank, once the run has been saved anew. Returns what the job said."""
    checkpoint = Path("mlp/trained.safetensors")
    before = checkpoint.read_bytes() if checkpoint.exists() else None
    wrapper = ["sh", "-c", 'echo $$ > pid$OMPI_COMM_WORLD_RANK; exec "$@"', "sh"]
    job = subprocess.Popen(launched(ranks, []) + wrapper + command.split(), stderr=subprocess.PIPE, text=True)
    deadline = time.monotonic() + TIME_LIMIT
    while not checkpoint.exists() or checkpoint.read_bytes() == before:
        assert job.poll() is None and time.monotonic() < deadline, "the job saved nothing"
        time.sleep(0.01)
    os.kill(int(Path(f"pid{ranks - 1}").read_text()), how)
    said = job.communicate(timeout=TIME_LIMIT)[1]
    assert job.returncode != 0, "the job ended well, though a rank was ended"
    return said


def check_resume() -> None:
    command, checkpoint = training("mlp", "--steps 1500 --lr 0.001 --save-every 20"), Path("mlp/trained.safetensors")
    call(2, command, "--overwrite")
    calm = load_file(checkpoint)
    for last_ranks in (2, 3, 1):
        checkpoint.unlink()
        end_rank(f"{command} --resume", 2, signal.SIGKILL)
        assert end_rank(f"{command} --resume", 2, signal.SIGTERM).count("error: stopped after step") == 1
        done = call(last_ranks, command, "--resume")
        assert "resuming after step" in done.stderr and "Trained for 1,500 steps" in done.stdout, done
        resumed = load_file(checkpoint)
        apart = distance(resumed, calm)
        print(f"killed on 2 ranks and resumed on {last_ranks}: {apart:.1e} from a calm run")
        assert last_ranks != 2 or all(np.array_equal(resumed[name], calm[name]) for name in calm)


def check_errors() -> None:
    arrays, command = dict(np.load("mlp.npz")), training("mlp", "--overwrite")
    np.savez("label.npz", x=arrays["x"], labels=np.where(np.arange(SAMPLES) == 13, 77, arrays["labels"]))
    np.savez("nan.npz", x=np.where(np.arange(SAMPLES)[:, None] == 6, np.nan, arrays["x"]), labels=arrays["labels"])
    np.savez("other.npz", x=-arrays["x"], labels=arrays["labels"])
    saved = Path("mlp/trained.safetensors").read_bytes()

    def with_data(name: str) -> str:
        return command.replace("mlp.npz", name)

    for first, second, expected in [
        (with_data("label.npz"), with_data("label.npz"), ["sample 13", "the label 77"]),
        (with_data("nan.npz"), with_data("nan.npz"), ["rank 1: step 1", "the loss is NaN", "'x'"]),
        (command, with_data("absent.npz"), ["rank 1: ", "absent.npz"]),
        (command, with_data("other.npz"), ["--data is 23 samples", "on rank 1"]),
        (command, f"{command} --device ndarray", ["the device is cpu on rank 0, but ndarray on rank 1"]),
        (command, f"{command} --lr 0.5", ["--lr is 0.0001 on rank 0, but 0.5 on rank 1"]),
        (command, training("cnn", "--overwrite"), ["on rank 1"]),
        (f"{command} --metrics absent/log", command, ["rank 0: ", "absent/log"]),
    ]:
        said = call(1, *MPIRUN, "-n 1", first, ": -n 1", second, succeeds=False).stderr
        assert said.count("error: ") == 1 and all(text in said for text in expected), said
    assert Path("mlp/trained.safetensors").read_bytes() == saved
    print("an error on one rank ends all, and is told once")


def check_other_commands() -> None:
    # MPI would wait for the last rank, which never starts it.
    for alone in ("quantize mlp.onnx --out q.onnx", "run mlp.onnx --out y.npz", "report mlp --out r.html"):
        call(1, *MPIRUN, f"-n 1 qat {alone} --data mlp.npz : -n 1 qat devices : -n 1 true")
    for flags in ("--metric auc", "--metric cosine --float-model cnn.onnx --loss distill"):
        command = f"qat eval cnn.qdq.onnx --data cnn.npz --json --batch-size 40 {flags}"
        alone, shared = (json.loads(call(ranks, command).stdout) for ranks in (1, 3))
        assert all(abs(alone[key] - shared[key]) < 1e-5 for key in ("loss", "value", "accuracy")), (alone, shared)
    command = "qat finetune cnn.onnx --data cnn.npz --eval-data cnn.npz --weights int4 --steps 30 --out tuned --json"
    alone, shared = (json.loads(call(ranks, command).stdout) for ranks in (1, 3))
    start, end, expected = (
        run["evaluation"]["loss"] for run in (shared["quantized"], shared["trained"], alone["trained"])
    )
    print(f"finetune on 3 ranks takes the loss from {start:.4f} to {end:.4f}, and alone to {expected:.4f}")
    assert abs(end - expected) < 0.1 * (start - expected) and not Path("tuned.qat-run").exists()


def check_speed(workload: Path) -> None:
    call(1, "qat-gen", workload / "model.onnx", "--out timed")
    command = f"qat bench timed --data {workload}/batch.npz --threads 1 --device cpu --json"
    rounds = [[json.loads(call(ranks, command).stdout)["step_ms"] for ranks in (1, 2)] for _ in range(7)]
    one, two = np.median(rounds, axis=0)
    print(f"{workload.name}: {one:.0f} ms on one rank and {two:.0f} ms on two, {one / two:.2f} times as fast")
    assert one / two >= LEAST_SPEEDUP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("--speed", type=lambda path: Path(path).resolve(), metavar="WORKLOAD")
    args = parser.parse_args()
    os.environ["PATH"] = f"{args.binaries.resolve()}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        if args.speed:
            return check_speed(args.speed)
        for name in MODELS:
            make_case(name)
        check_same_step("mlp", [2, 3, 4])
        check_same_step("cnn", [2, 3, 4])
        check_same_step("cnn", [2], "--accumulate 2 --class-weights balanced")
        check_same_step("wide", [3])
        check_errors()
        check_resume()
        check_other_commands()


if __name__ == "__main__":
    main()
