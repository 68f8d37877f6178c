"""Runs packed language models in onnxruntime, and generates with one in onnxruntime-genai."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node, make_opsetid

from tests.python.support.arrays import first
from tests.python.support.graphs import float_model
from tests.python.support.peer import optimized_operators, outputs_of

WORDS = 1600
# Three blocks of 32 leave the last byte of a row's zero points half empty.
WIDTH = 96
MICROSOFT = {"domain": "com.microsoft"}


def decoder(dtype):
    """Returns a block of a Qwen as onnxruntime-genai's builder writes it, with a tied table."""
    random = np.random.default_rng(0)
    shapes = {"head": (WIDTH, WORDS), "qkv": (WIDTH, 160), "bias": (160,), "out": (WIDTH, WIDTH)}
    shapes |= {"gate": (WIDTH, 72), "up": (WIDTH, 72), "down": (72, WIDTH)}
    constants = {name: random.normal(0, 0.1, shape) for name, shape in shapes.items()}
    constants |= {name: random.uniform(0.5, 2, WIDTH) for name in ("first", "second", "last")}
    angles = np.outer(np.arange(16), 1e4 ** (-np.arange(8) / 8))
    constants |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    constants = {name: value.astype(dtype) for name, value in constants.items()} | {"one": np.array([1])}
    attention = ["biased", "", "", "past.0.key", "past.0.value", "ends32", "length32", "cos", "sin"]
    present = ["present.0.key", "present.0.value"]
    skip = "SkipSimplifiedLayerNormalization"
    nodes = [
        make_node("ReduceSum", ["attention_mask", "one"], ["lengths"], keepdims=0),
        make_node("Sub", ["lengths", "one"], ["ends"]),
        make_node("Cast", ["ends"], ["ends32"], to=TensorProto.INT32),
        make_node("Shape", ["attention_mask"], ["length"], start=1),
        make_node("Cast", ["length"], ["length32"], to=TensorProto.INT32),
        make_node("Transpose", ["head"], ["table"]),
        make_node("Gather", ["table", "input_ids"], ["embedded"]),
        make_node("SimplifiedLayerNormalization", ["embedded", "first"], ["a"]),
        make_node("MatMul", ["a", "qkv"], ["packed"]),
        make_node("Add", ["packed", "bias"], ["biased"]),
        make_node(
            "GroupQueryAttention", attention, ["mixed", *present], num_heads=6, kv_num_heads=2, do_rotary=1, **MICROSOFT
        ),
        make_node("MatMul", ["mixed", "out"], ["attended"]),
        make_node(skip, ["embedded", "attended", "second"], ["b", "", "", "sum"], **MICROSOFT),
        make_node("MatMul", ["b", "gate"], ["gates"]),
        make_node("Sigmoid", ["gates"], ["open"]),
        make_node("MatMul", ["b", "up"], ["hidden"]),
        make_node("Mul", ["open", "hidden"], ["gated"]),
        make_node("MatMul", ["gated", "down"], ["lowered"]),
        make_node(skip, ["sum", "lowered", "last"], ["c"], **MICROSOFT),
        make_node("MatMul", ["c", "head"], ["logits"]),
    ]
    inputs = {"input_ids": ["n", "s"], "attention_mask": ["n", "t"]} | {
        name: ["n", 2, "p", 16] for name in attention[3:5]
    }
    outputs = {"logits": ["n", "s", WORDS]} | {name: ["n", 2, "t", 16] for name in present}
    model = float_model("decoder", nodes, inputs, outputs, constants, opset=21, ir_version=10)
    model.opset_import.append(make_opsetid("com.microsoft", 1))
    for position, info in enumerate([*model.graph.input, *model.graph.output]):
        info.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype if position > 1 else int))
    return model


def distance(ours, exact):
    return np.linalg.norm(ours.astype(np.float32) - exact) / np.linalg.norm(exact.astype(np.float32))


@pytest.mark.parametrize(
    ("weights", "dtype", "limit"),
    [
        ("int8", np.float32, 0.04),
        ("uint8", np.float16, 0.04),
        ("int4", np.float16, 0.3),
        ("uint4", np.float32, 0.3),
        ("int2", np.float32, 1.0),
        ("uint2", np.float32, 1.0),
    ],
)
def test_onnxruntime_computes_what_we_do(binaries, tmp_path, weights, dtype, limit):
    model = decoder(dtype)
    onnx.save(model, tmp_path / "float.onnx")
    ids = np.random.default_rng(1).integers(0, WORDS, (40, 12))
    data = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    np.savez(tmp_path / "data.npz", **data)
    flags = ["--data", "data.npz", "--out"]
    binaries.qat("quantize", "float.onnx", "--weights", weights, "--block-size", 32, *flags, "out.onnx", cwd=tmp_path)
    binaries.qat("run", "out.onnx", *flags, "y.npz", cwd=tmp_path)

    feeds = data | {f"past.0.{part}": np.zeros((40, 2, 0, 16), dtype) for part in ("key", "value")}
    theirs = first(outputs_of(tmp_path / "out.onnx", feeds, optimized=True))
    assert distance(theirs, first(outputs_of(model, feeds, optimized=True))) < limit
    # onnxruntime also rounds each product's input to int8.
    assert distance(theirs, np.load(tmp_path / "y.npz")["logits"]) < 0.03
    operators = optimized_operators(tmp_path / "out.onnx")
    assert (operators["MatMulNBits"], operators["GatherBlockQuantized"], operators["MatMul"]) == (8, 1, 0)


@pytest.mark.download
def test_a_qwen_folder_generates_as_its_float_model_does(binaries, tmp_path):
    genai = pytest.importorskip("onnxruntime_genai")
    from benches.make_language import QWEN_SIZES, make_qwen

    make_qwen(tmp_path, QWEN_SIZES["qwen"])
    binaries.qat("quantize", "float", "--out", "int8", cwd=tmp_path)

    def logits_with_cache(name):
        model = genai.Model(str(tmp_path / name))
        generator = genai.Generator(model, genai.GeneratorParams(model))
        for word in ("The history", " of", " the", " city"):
            generator.append_tokens(genai.Tokenizer(model).encode(word))
        return generator.get_logits()

    assert distance(logits_with_cache("int8"), logits_with_cache("float")) < 0.05
