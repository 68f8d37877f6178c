"""Compares `qat eval` with scikit-learn: python check_metrics.py BIN_FOLDER

Each metric, and the losses with class and sample weights, on a model with four classes and on one with one logit.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from check_quantize import call
from onnx import TensorProto, helper, numpy_helper
from sklearn import metrics
from sklearn.utils.class_weight import compute_sample_weight

SAMPLES, FEATURES = 500, 6


def check(qat: Path, outputs: int) -> None:
    random = np.random.default_rng(outputs)
    # Few distinct values, so that scores tie as quantized ones do.
    x = random.integers(-2, 3, (SAMPLES, FEATURES)).astype(np.float32)
    weight = (random.integers(-2, 3, (FEATURES, outputs)) / 4).astype(np.float32)
    ends = [("x", FEATURES), ("y", outputs)]
    source, result = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", size]) for name, size in ends)
    nodes, constants = [helper.make_node("MatMul", ["x", "w"], ["y"])], [numpy_helper.from_array(weight, "w")]
    graph = helper.make_graph(nodes, "scores", [source], [result], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), "model.onnx")

    logits = (x @ weight).astype(np.float64)
    logits = np.hstack([0 * logits, logits]) if outputs == 1 else logits
    chances, classes = np.exp(logits) / np.exp(logits).sum(1, keepdims=True), logits.shape[1]
    labels = (logits - np.arange(classes) + random.gumbel(size=logits.shape)).argmax(1)
    answers, by_sample, listed = logits.argmax(1), random.uniform(0, 2, SAMPLES), np.arange(1, classes + 1)
    np.savez("plain.npz", x=x, labels=labels)
    np.savez("weighted.npz", x=x, labels=labels, sample_weight=by_sample)

    def loss(weights: Any) -> float:
        return metrics.log_loss(labels, chances, sample_weight=weights)

    ranked = chances[:, 1] if outputs == 1 else chances
    expected = {
        "accuracy": metrics.accuracy_score(labels, answers),
        "balanced-accuracy": metrics.balanced_accuracy_score(labels, answers),
        "f1": metrics.f1_score(labels, answers, average="binary" if outputs == 1 else "macro"),
        "auc": metrics.roc_auc_score(labels, ranked, multi_class="ovr"),
        "loss": loss(None),
        "loss --class-weights balanced": loss(compute_sample_weight("balanced", labels)),
        f"loss --class-weights {','.join(map(str, listed))} --data weighted.npz": loss(listed[labels] * by_sample),
    } | ({"perplexity": np.exp(loss(None))} if outputs > 1 else {})
    for flags, value in expected.items():
        words = f"eval model.onnx --json --metric {flags} {'' if '--data' in flags else '--data plain.npz'}".split()
        ours = json.loads(call(qat, *words))["value"]
        print(f"{outputs} outputs, {flags}: {ours:.6f}, and scikit-learn {value:.6f}")
        # Rounding may part chances that tie.
        assert abs(ours - value) < (1e-3 if flags == "auc" and outputs > 1 else 1e-5)


def main() -> None:
    qat = Path(sys.argv[1]).resolve() / "qat"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for outputs in (4, 1):
            check(qat, outputs)


if __name__ == "__main__":
    main()
