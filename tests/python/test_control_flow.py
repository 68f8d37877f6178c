"""Takes models with control flow, and with sizes that depend on values, through each command, beside onnxruntime."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

from tests.python.support.arrays import batches, relative_error
from tests.python.support.control_models import BODIES, control_model
from tests.python.support.peer import count_operators, outputs_of, run_session, session

BATCH_SIZE = 8


@pytest.fixture(params=BODIES)
def model(request, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(control_model(request.param), path)
    return path


def samples(count):
    return np.float32(np.random.default_rng(1).normal(size=(count, 5, 8)))


def predict(path, x):
    engine = session(path, optimized=True)
    return np.concatenate([run_session(engine, batch)["y"] for batch in batches({"x": x}, BATCH_SIZE)])


def float_matrices(graph):
    return {tensor.name for tensor in graph.initializer if tensor.data_type == 1 and len(tensor.dims) == 2}


@pytest.mark.parametrize("sign", [1, -1])
def test_outputs_and_gradients_are_those_of_onnxruntime(binaries, model, tmp_path, sign):
    batch = {"x": sign * samples(3), "target": np.ones((3, 4), np.float32)}
    np.savez(tmp_path / "data.npz", **batch)
    binaries.qat("run", model, "--data", "data.npz", "--out", "out.npz", cwd=tmp_path)
    assert relative_error(np.load(tmp_path / "out.npz")["y"], predict(model, batch["x"])) < 1e-5

    folder = tmp_path / "artifacts"
    binaries.qat_gen(model, "--out", folder, "--loss", "mse", "--optimizer", "sgd")
    onnx.checker.check_model(folder / "training_model.onnx")
    state = load_file(folder / "checkpoint.safetensors")
    stored = outputs_of(folder / "training_model.onnx", state | batch, optimized=True)

    step = ["--steps", 1, "--lr", 1, "--schedule", "constant", "--batch-size", 3, "--precision", "f32"]
    binaries.qat("train", folder, "--data", tmp_path / "data.npz", *step)
    trained = load_file(folder / "trained.safetensors")

    evaluation = session(folder / "eval_model.onnx", optimized=False)
    rng = np.random.default_rng(2)
    weights = [tensor.name for tensor in onnx.load(model).graph.initializer]
    for name in weights:
        gradient = stored[f"{name}_grad"]
        assert np.allclose(state[name] - trained[name], gradient, rtol=1e-3, atol=1e-5), name
        change = np.float32(rng.normal(0, 3e-4, gradient.shape))
        up, down = (run_session(evaluation, state | batch | {name: state[name] + d})["loss"] for d in (change, -change))
        assert np.isclose((up - down) / 2, np.sum(gradient * change), rtol=0.02, atol=1e-6), name


@pytest.mark.parametrize("flags", [[], ["--activations", "none"]], ids=["both", "weights"])
def test_every_layer_that_runs_is_quantized(binaries, model, tmp_path, flags):
    x = samples(96)
    np.savez(tmp_path / "data.npz", x=x)
    binaries.qat("quantize", model, "--data", "data.npz", "--out", "out.onnx", "--reduce-range", *flags, cwd=tmp_path)
    source = onnx.load(model)
    quantized = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(quantized)
    # One model has a layer that never sees a row, so that nothing can calibrate its input.
    assert float_matrices(quantized.graph) <= ({"w1"} if source.graph.name == "no_chosen_steps" else set())
    for kind in ("If", "Loop", "Scan"):
        assert count_operators(quantized.graph)[kind] == count_operators(source.graph)[kind]
    assert relative_error(predict(tmp_path / "out.onnx", x), predict(model, x)) < 0.05


def test_finetuning_lowers_the_loss_in_onnxruntime(binaries, model, tmp_path):
    x = samples(96)
    target = -predict(model, x)
    np.savez(tmp_path / "data.npz", x=x, target=np.float32(target))
    flags = ["--loss", "mse", "--distill-weight", 0, "--steps", 60, "--lr", 0.01, "--batch-size", BATCH_SIZE]
    binaries.qat("finetune", model, "--data", "data.npz", "--out", "out.onnx", "--reduce-range", *flags, cwd=tmp_path)
    before, after = (np.mean((predict(path, x) - target) ** 2) for path in (model, tmp_path / "out.onnx"))
    assert after < 0.7 * before
