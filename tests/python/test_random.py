"""The random operators: their distributions, and who shares their numbers."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.python.support.graphs import float_model
from tests.python.support.peer import count_operators, outputs_of

COUNT = 40_000


def qat_run(binaries, folder, model, x):
    onnx.save(model, folder / "run.onnx")
    np.savez(folder / "in.npz", x=x)
    binaries.qat("run", "run.onnx", "--data", "in.npz", "--out", "out.npz", cwd=folder)
    return dict(np.load(folder / "out.npz"))


def test_draws_have_their_distributions_and_are_independent(binaries, tmp_path):
    nodes = [
        helper.make_node("RandomUniform", [], ["a"], shape=[1, COUNT], low=-1.0, high=3.0),
        helper.make_node("RandomUniformLike", ["x"], ["b"]),
        helper.make_node("RandomNormal", [], ["c"], shape=[1, COUNT], mean=2.0, scale=0.5),
        helper.make_node("RandomNormalLike", ["x"], ["d"]),
        helper.make_node("RandomNormalLike", ["x"], ["e"]),
        helper.make_node("Bernoulli", ["x"], ["f"]),
        helper.make_node("Multinomial", ["logits"], ["classes"], sample_size=COUNT),
        helper.make_node("Cast", ["classes"], ["g"], to=TensorProto.FLOAT),
    ]
    logits = np.log(np.array([[2, 5, 3]], np.float32))
    outputs = dict.fromkeys("abcdefg", (1, COUNT))
    model = float_model("draws", nodes, {"x": [1, COUNT]}, outputs, {"logits": logits})
    x = np.full((1, COUNT), 0.3, np.float32)
    draws = qat_run(binaries, tmp_path, model, x)
    moments = [(1, 4 / 12**0.5), (0.5, 1 / 12**0.5), (2, 0.5), (0, 1), (0, 1), (0.3, 0.21**0.5), (1.1, 0.7)]
    noise = 4.5 / COUNT**0.5
    for name, (mean, deviation) in zip("abcdefg", moments):
        assert abs(draws[name].mean() - mean) < noise * deviation, name
        assert abs(draws[name].std() - deviation) < noise * deviation, name
    assert abs((np.abs(draws["d"]) > 2).mean() - 0.0455) < noise * 0.21

    again = qat_run(binaries, tmp_path, model, x)
    assert all(np.array_equal(draws[name], again[name]) for name in draws)
    x[0, 7] = 0.31
    other = qat_run(binaries, tmp_path, model, x)
    series = [*draws.values(), *other.values(), *(np.roll(values, 1) for values in draws.values())]
    assert np.abs(np.corrcoef(np.concatenate(series)) - np.eye(len(series))).max() < noise


def test_a_quantized_model_draws_what_its_float_model_does(binaries, tmp_path):
    rng = np.random.default_rng(0)
    nodes = [
        helper.make_node("MatMul", ["x", "w1"], ["mean"]),
        helper.make_node("RandomNormalLike", ["mean"], ["noise"]),
        helper.make_node("RandomUniform", [], ["shift"], shape=[1, 16]),
        helper.make_node("MatMul", ["shift", "w2"], ["mixed"]),
        helper.make_node("Sum", ["mean", "noise", "mixed"], ["latent"]),
        helper.make_node("MatMul", ["latent", "w3"], ["y"]),
    ]
    weights = {f"w{index}": rng.normal(0, 0.25, (16, 16)).astype(np.float32) for index in (1, 2, 3)}
    model = float_model("sampler", nodes, {"x": ["n", 16]}, {"y": ["n", 16]}, weights)
    onnx.save(model, tmp_path / "float.onnx")
    x = rng.normal(size=(256, 16)).astype(np.float32)
    np.savez(tmp_path / "data.npz", x=x)
    binaries.qat("finetune", "float.onnx", "--data", "data.npz", "--steps", 5, "--out", "out.onnx", cwd=tmp_path)

    trained = onnx.load(tmp_path / "out.onnx")
    counts = count_operators(trained.graph)
    assert counts["RandomNormalLike"] == counts["RandomUniform"] == 1
    assert counts["DequantizeLinear"] >= 3
    assert outputs_of(trained, {"x": x}, optimized=True)["y"].shape == (256, 16)
    ours, theirs = (qat_run(binaries, tmp_path, each, x)["y"] for each in (trained, model))
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs)
