"""Strips each corpus model of its quantizers, quantizes it with `qat quantize`, and runs the result in onnxruntime.

By default the cases take the configurations in turn. The other combinations are marked slow.
"""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from tests.python.support.arrays import first, relative_error
from tests.python.support.graphs import without_quantizers
from tests.python.support.paths import CORPUS, corpus_cases
from tests.python.support.peer import outputs_of

# The cases that `without_quantizers` cannot turn into a float model.
NO_FLOAT_MODEL = {"brevitas_w4a4", "ort_contrib_domain", "torch_qat_per_channel"}


@dataclass(frozen=True)
class Configuration:
    """One way to quantize."""

    target: str
    flags: str
    # The greatest relative distance from the float output. The networks are random and deep, so this only catches a
    # model that has been destroyed.
    max_error: float


CONFIGURATIONS = [
    Configuration("ort", "", 0.3),
    Configuration("ort", "--activations int8 --per-tensor --calibration percentile", 0.3),
    Configuration("ort", "--weights int4 --activations uint4", 1.0),
    Configuration("ort", "--weights uint4 --block-size 16", 0.7),
    Configuration("ort", "--weights float8e4m3fn", 0.5),
    Configuration("ort", "--weights int16 --activations int16", 0.01),
    Configuration("ort", "--weights none", 0.3),
    Configuration("tensorrt", "--calibration mse", 0.3),
    Configuration("qnn", "--activations uint16", 0.3),
]


def combinations():
    parameters = []
    for number, case in enumerate(corpus_cases()):
        if case in NO_FLOAT_MODEL:
            continue
        in_turn = CONFIGURATIONS[number % len(CONFIGURATIONS)]
        for configuration in CONFIGURATIONS:
            marks = [] if configuration is in_turn else [pytest.mark.slow]
            name = f"{case} {configuration.target} {configuration.flags}".strip()
            parameters.append(pytest.param(case, configuration, id=name, marks=marks))
    return parameters


@pytest.mark.parametrize(("case", "configuration"), combinations())
def test_result_suits_its_target_and_agrees_with_onnxruntime(binaries, tmp_path, case, configuration):
    data = CORPUS / case / "batch.npz"
    source = tmp_path / "float.onnx"
    out = tmp_path / "quantized.onnx"
    model = without_quantizers(onnx.load(CORPUS / case / "model.onnx"))
    assert model is not None, "the case belongs in NO_FLOAT_MODEL"
    onnx.save(model, source)

    target = ["--target", configuration.target]
    binaries.qat("quantize", source, "--data", data, "--out", out, *target, *configuration.flags.split())
    onnx.checker.check_model(out, full_check=True)
    findings = binaries.qat_json("inspect", out, *target)["findings"]
    assert not [finding for finding in findings if finding["verdict"] != "unfused"]

    binaries.qat("run", out, "--data", data, "--out", tmp_path / "outputs.npz")
    ours = first(np.load(tmp_path / "outputs.npz"))
    batch = dict(np.load(data))
    # The integer kernels are no engine for another target's model, whose weights may saturate them.
    theirs = first(outputs_of(out, batch, optimized=configuration.target == "ort"))
    error = relative_error(theirs, first(outputs_of(source, batch, optimized=True)))
    assert error <= configuration.max_error

    # A value on a tie can round either way in two engines, so their gap is judged beside the quantization's error.
    # A float16 model has far more such values, as onnxruntime rounds to float16 at each quantizer and we do not.
    is_half = model.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    max_gap = max(error if is_half else 0.5 * error, 5e-3)
    assert relative_error(ours, theirs) <= max_gap
