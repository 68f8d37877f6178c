"""Compares a language model's tokens with transformers', and its scores with numpy's."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from tests.python.support.graphs import float_model

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = 40

# It uses what real templates do: whitespace control, namespaces, Python's methods, tools and JSON.
TEMPLATE = """{{- bos_token }}
{%- set state = namespace(turns=0) %}
{% if tools is not none %}
    {% for tool in tools %}
{{ tool | tojson }}{{ tool.function | tojson(indent=2) }}
    {% endfor %}
{% endif %}
{% for message in messages[::-1] | reverse %}
    {% if message.role == 'system' and not loop.first %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
[{{ state.turns }} {{ message['role'].upper() }} {{ message.get('tool_calls') is not none }}]
    {%- generation %}{{ message.content.split('</think>')[-1].lstrip('\\n') | trim }}{% endgeneration %}
    {% for call in message.tool_calls %}{{ call.function.arguments | tojson(ensure_ascii=False) }}{% endfor %}
{{ eos_token }}
{% endfor %}
"""
TOOL = {"type": "function", "function": {"name": "add", "description": "a < b & it's \\u003c é", "parameters": {}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"z": 1.5, "a": [True, None]}}}
CONVERSATIONS = [
    {"messages": [{"role": "user", "content": "Héllo,\n\tyou 🙂 "}, {"role": "assistant", "content": "x</think>\nHi"}]},
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Add them"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
        ],
        "tools": [TOOL],
    },
]


@pytest.fixture(autouse=True)
def _workplace(monkeypatch, tmp_path, engine_library):
    monkeypatch.chdir(tmp_path)


def save_on_tokens(path, nodes, output_shape, constants):
    model = float_model("on tokens", nodes, {"input_ids": ["n", "s"]}, {"logits": output_shape}, constants)
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.INT64
    onnx.save(model, path)


def our_ids(binaries, data, *flags):
    """Returns the ids that a model gets, from one that returns them."""
    save_on_tokens("echo.onnx", [make_node("Cast", ["input_ids"], ["logits"], to=TensorProto.FLOAT)], ["n", "s"], {})
    binaries.qat("run", "echo.onnx", "--data", data, "--tokenizer", "t/tokenizer.json", "--out", "y.npz", *flags)
    return np.load("y.npz")["logits"].astype(int).tolist()


@pytest.fixture
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(CHAT_MODEL)


@pytest.mark.download
@pytest.mark.parametrize("template", [None, TEMPLATE], ids=["own", "with tools"])
def test_conversations_get_the_tokens_of_apply_chat_template(binaries, tokenizer, template):
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.save_pretrained("t")
    for line in CONVERSATIONS:
        Path("d.jsonl").write_text(json.dumps(line))
        expected = tokenizer.apply_chat_template(line["messages"], tools=line.get("tools"), return_dict=True)
        assert our_ids(binaries, "d.jsonl") == [expected["input_ids"]]


@pytest.mark.download
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_windows_hold_the_tokens_of_the_whole_text(binaries, tokenizer, line_end):
    tokenizer.save_pretrained("t")
    text = "".join(path.read_text() for path in sorted(Path(__file__).parent.glob("*.py")))
    Path("d.txt").write_text(text, newline=line_end)
    ids = tokenizer(text)["input_ids"]
    starts = [min(start, len(ids) - 256) for start in range(0, len(ids), 256)]
    assert our_ids(binaries, "d.txt", "--next-token") == [ids[start : start + 256] for start in starts]


def log_softmax(logits):
    return logits - np.log(np.exp(logits.astype(np.float64)).sum(-1, keepdims=True))


@pytest.mark.parametrize("engine", [[], ["--engine", "onnxruntime"]], ids=["ours", "onnxruntime"])
def test_perplexity_divergence_and_agreement(binaries, engine):
    random = np.random.default_rng(0)
    table = random.normal(size=(WORDS, 8)).astype(np.float32)
    head = random.normal(size=(8, WORDS)).astype(np.float32)
    heads = {"float.onnx": head, "rounded.onnx": head.round()}
    for path, weight in heads.items():
        nodes = [make_node("Gather", ["table", "input_ids"], ["h"]), make_node("MatMul", ["h", "head"], ["logits"])]
        save_on_tokens(path, nodes, ["n", "s", WORDS], {"table": table, "head": weight})
    words = {"type": "WordLevel", "vocab": {f"w{word}": word for word in range(WORDS)}, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    Path("t.json").write_text(json.dumps(tokenizer))
    ids = random.integers(WORDS, size=(30, 16))
    Path("d.txt").write_text("\n".join(" ".join(f"w{word}" for word in line) for line in ids.reshape(-1, 5)))

    data = ["--data", "d.txt", "--tokenizer", "t.json", "--max-length", 16, "--next-token"]
    flags = ["--float-model", "float.onnx", "--batch-size", 7, *engine]
    scores = binaries.qat_json("eval", "rounded.onnx", *data, *flags)
    exact, ours = (log_softmax(table[ids] @ weight) for weight in heads.values())
    taken = np.take_along_axis(ours[:, :-1], ids[:, 1:, None], 2)
    assert scores["perplexity"] == pytest.approx(np.exp(-taken.mean()), rel=1e-5)
    assert scores["kl_divergence"] == pytest.approx((np.exp(exact) * (exact - ours)).sum(-1).mean(), rel=1e-5)
    assert scores["agreement"] == pytest.approx(np.mean(exact.argmax(-1) == ours.argmax(-1)))
