"""Takes models whose layers choose the sizes of their results through each command, beside onnxruntime."""

import re

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.python.support.peer import run_session, session

# Each body makes `y` from `x` of shape [1, 24, 8]. A name such as `w1` is a matrix of 8 by 8.
BODIES = {
    # As in a speech synthesizer, each input lasts a number of frames, and noise is added to those.
    "durations": """
        logarithms = MatMul(x, w1)
        mean = ReduceMean<axes = [0, 2], keepdims = 0>(logarithms)
        doubled = Add(mean, mean)
        durations = Exp(doubled)
        frames = Ceil(durations)
        ends = CumSum(frames, zero)
        length = ReduceSum<keepdims = 0>(frames)
        times = Range(nought, length, unit)
        column = Unsqueeze(times, second)
        is_past = GreaterOrEqual(column, ends)
        past = Cast<to = 7>(is_past)
        owners = ReduceSum<keepdims = 0>(past, second)
        repeated = Gather<axis = 1>(x, owners)
        noise = RandomNormalLike(repeated)
        noisy = Add(repeated, noise)
        y = MatMul(noisy, w2)
    """,
    # As in a two-stage detector, the best boxes are thinned out, and a head reads those that are left.
    "proposals": """
        raw = MatMul(x, w1)
        scores = ReduceMean<axes = [2], keepdims = 0>(raw)
        twelve = Constant<value = int64[1] {12}>()
        best, order = TopK(scores, twelve)
        flat = Squeeze(order, first)
        candidates = Gather<axis = 1>(x, flat)
        corners, rest = Split<axis = 2>(candidates)
        ranked = Unsqueeze(best, second)
        overlap = Constant<value = float[1] {0.1}>()
        triples = NonMaxSuppression(corners, ranked, twelve, overlap)
        kept = Gather<axis = 1>(triples, two)
        features = Gather<axis = 1>(candidates, kept)
        y = MatMul(features, w2)
    """,
    # No other model can follow a choice inside a loop.
    "stopping": """
        start = Gather<axis = 1>(x, zero)
        yes = Constant<value = bool {1}>()
        limit = Constant<value = int64 {12}>()
        last, all = Loop(limit, yes, start) <body = b (int64 i, bool c, float[1, 8] s) => (bool d, float[1, 8] n, o) {
            p = MatMul(s, w1)
            n = Tanh(p)
            o = Identity(n)
            sum = ReduceSum<keepdims = 0>(n)
            d = Less(sum, unit)
        }>
        steps = Transpose<perm = [1, 0, 2]>(all)
        y = MatMul(steps, w2)
    """,
}
CONSTANTS = """
    zero = Constant<value = int64 {0}>()
    two = Constant<value = int64 {2}>()
    first = Constant<value = int64[1] {0}>()
    second = Constant<value = int64[1] {1}>()
    nought = Constant<value = float {0}>()
    unit = Constant<value = float {1}>()
"""


@pytest.fixture(params=BODIES)
def folder(request, tmp_path, engine_library):
    """Holds `model.onnx` and `data.npz`."""
    body = BODIES[request.param]
    header = '<ir_version: 9, opset_import: ["" : 17]> m (float[1, 24, 8] x) => (float[1, ?, 8] y)'
    model = onnx.parser.parse_model(f"{header} {{ {CONSTANTS} {body} }}")
    rng = np.random.default_rng(0)
    for name in sorted(set(re.findall(r"\bw\d\b", body))):
        model.graph.initializer.append(numpy_helper.from_array(np.float32(rng.normal(0, 0.4, (8, 8))), name))
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=np.float32(rng.normal(size=(96, 24, 8))))
    return tmp_path


def test_the_error_is_that_of_the_rounding_here_and_in_onnxruntime(binaries, folder):
    binaries.qat("quantize", "model.onnx", "--data", "data.npz", "--out", "out.onnx", cwd=folder)
    scoring = ["eval", "out.onnx", "--float-model", "model.onnx", "--data", "data.npz"]
    ours, theirs = (binaries.qat_json(*scoring, *flags, cwd=folder) for flags in ([], ["--engine", "onnxruntime"]))
    assert 0 < ours["error"] < 0.1
    assert theirs["error"] == pytest.approx(ours["error"], rel=0.3)


def test_distillation_runs_where_the_two_models_choose_differently(binaries, folder):
    flags = ["--weights", "int4", "--steps", 20, "--batch-size", 4, "--out", "out.onnx"]
    outcome = binaries.qat_json("finetune", "model.onnx", "--data", "data.npz", *flags, cwd=folder)
    assert outcome["trained"]["evaluation"]["loss"] <= outcome["quantized"]["evaluation"]["loss"]

    samples = np.load(folder / "data.npz")["x"][:, None]
    engines = [session(folder / name, optimized=True) for name in ("model.onnx", "out.onnx")]
    exact, rounded = (np.array([run_session(engine, {"x": x})["y"].shape[1] for x in samples]) for engine in engines)
    assert np.any(exact != rounded)
    assert rounded.mean() == pytest.approx(exact.mean(), rel=0.1)


def test_a_vocoder_is_judged_by_its_spectrum_and_gains_no_hiss(binaries, tmp_path, engine_library):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17]> m (float[n, 16, t] x) => (float[n, 1, ?] y) {
            a = Conv(x, w1)
            b = ConvTranspose<strides = [8]>(a, w2)
            c = LeakyRelu(b)
            d = ConvTranspose<strides = [8]>(c, w3)
            y = Conv(d, w4)
        }""")
    rng = np.random.default_rng(0)
    # Long smooth filters leave the high frequencies nearly empty, as they are in speech.
    weights = {"w1": (16, 16, 1), "w2": (16, 16, 16), "w3": (16, 8, 64), "w4": (1, 8, 1)}
    for name, shape in weights.items():
        values = rng.normal(0, 0.2, (*shape[:2], 1)) * np.hanning(shape[2] + 2)[1:-1]
        model.graph.initializer.append(numpy_helper.from_array(np.float32(values), name))
    onnx.save(model, tmp_path / "model.onnx")
    x = np.float32(rng.normal(size=(32, 16, 40)))
    np.savez(tmp_path / "data.npz", x=x)

    outcome = binaries.qat_json("quantize", "model.onnx", "--data", "data.npz", "--out", "out.onnx", cwd=tmp_path)
    assert [own["output"] for own in outcome["quantized"]["evaluation"]["outputs"]] == ["y_spectrum"]
    assert [output.name for output in onnx.load(tmp_path / "out.onnx").graph.output] == ["y"]

    def high_power(name):
        sound = run_session(session(tmp_path / name, optimized=True), {"x": x})["y"]
        return np.mean(np.abs(np.fft.rfft(sound * np.hanning(sound.shape[-1])))[..., -500:] ** 2)

    assert high_power("out.onnx") < 2 * high_power("model.onnx")
