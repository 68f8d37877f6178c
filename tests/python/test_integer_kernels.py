"""Counts the integer kernels that onnxruntime makes of `qat quantize`'s models, and of quantize_static's."""

import re
from collections import Counter

import onnx
import pytest

from tests.python.support.graphs import without_quantizers
from tests.python.support.paths import CORPUS
from tests.python.support.peer import optimized_operators


def integer_kernels(model):
    operators = optimized_operators(model).elements()
    return Counter(name for name in operators if name.startswith(("QLinear", "QGemm")) or "Integer" in name)


def assert_as_many_kernels(binaries, source, folder, out):
    """Quantizes `source`, and compares with the model that quantize_static left in `folder`."""
    # By default, only quantize_static also quantizes the products of attention.
    has_attention = "bert" in folder.name
    flags = ["--layer", "MatMul=int8,uint8"] if has_attention else []
    binaries.qat("quantize", source, "--data", folder / "batch.npz", "--out", out, *flags)
    ours = integer_kernels(out)
    theirs = integer_kernels(folder / "model.onnx")
    print(f"{folder.name}: {ours.total()} {dict(ours)}; quantize_static: {theirs.total()} {dict(theirs)}")
    assert ours.total() > 0
    assert ours.total() >= theirs.total()


@pytest.mark.parametrize("case", ["ort_defaults", "ort_resnet_per_channel", "ort_mobilenet", "ort_bert"])
def test_corpus_model_has_as_many_kernels(binaries, tmp_path, case):
    source = tmp_path / "float.onnx"
    onnx.save(without_quantizers(onnx.load(CORPUS / case / "model.onnx")), source)
    assert_as_many_kernels(binaries, source, CORPUS / case, tmp_path / "ours.onnx")


@pytest.mark.parametrize("weights", ["int8", "int4", "uint4"])
@pytest.mark.parametrize("case", ["ort_resnet_per_channel", "ort_mobilenet", "ort_bert"])
def test_every_weight_reaches_an_integer_kernel(binaries, tmp_path, case, weights):
    float_model = without_quantizers(onnx.load(CORPUS / case / "model.onnx"))
    onnx.save(float_model, tmp_path / "float.onnx")
    flags = ["--data", CORPUS / case / "batch.npz", "--weights", weights, "--strict", "--out", tmp_path / "ours.onnx"]
    binaries.qat("quantize", tmp_path / "float.onnx", *flags)
    constants = {tensor.name for tensor in float_model.graph.initializer}
    products = (node for node in float_model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul"))
    layers = sum(node.input[1] in constants for node in products)
    kernels = integer_kernels(tmp_path / "ours.onnx")
    assert sum(count for name, count in kernels.items() if re.search("Conv|Gemm|MatMul", name)) == layers > 0


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["mlp", "resnet18", "mobilenet_v2", "bert"])
def test_workload_has_as_many_kernels(binaries, pytestconfig, tmp_path, workload):
    workloads = pytestconfig.getoption("workloads")
    if workloads is None:
        pytest.skip("--workloads names no folder")
    folder = workloads / workload
    assert_as_many_kernels(binaries, folder / "float.onnx", folder, tmp_path / "ours.onnx")
