"""Compares the metrics and weighted losses of `qat eval` with scikit-learn's."""

import numpy as np
import onnx
import pytest
from onnx import helper
from sklearn import metrics
from sklearn.utils.class_weight import compute_sample_weight

from tests.python.support.graphs import float_model

SAMPLES = 500
FEATURES = 6
TOLERANCE = 1e-5


class Classifier:
    """A linear classifier and its data, written to a folder. With one output, that is the logit of class 1."""

    def __init__(self, binaries, folder, outputs):
        self.binaries = binaries
        self.folder = folder
        self.is_binary = outputs == 1

        random = np.random.default_rng(outputs)
        # Few distinct values, so that scores tie as quantized ones do.
        x = random.integers(-2, 3, (SAMPLES, FEATURES)).astype(np.float32)
        weight = (random.integers(-2, 3, (FEATURES, outputs)) / 4).astype(np.float32)
        nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
        model = float_model("scores", nodes, {"x": ["n", FEATURES]}, {"y": ["n", outputs]}, {"w": weight})
        onnx.save(model, folder / "model.onnx")

        logits = (x @ weight).astype(np.float64)
        if self.is_binary:
            logits = np.hstack([0 * logits, logits])
        self.classes = logits.shape[1]
        self.probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        self.predicted = logits.argmax(1)
        # Noisy labels, with later classes rarer.
        self.labels = (logits - np.arange(self.classes) + random.gumbel(size=logits.shape)).argmax(1)
        self.sample_weights = random.uniform(0, 2, SAMPLES)
        np.savez(folder / "plain.npz", x=x, labels=self.labels)
        np.savez(folder / "weighted.npz", x=x, labels=self.labels, sample_weight=self.sample_weights)

    def assert_metric(self, flags, expected, data="plain.npz", tolerance=TOLERANCE):
        words = ["eval", "model.onnx", "--data", data, "--metric", *flags.split()]
        assert abs(self.binaries.qat_json(*words, cwd=self.folder)["value"] - expected) < tolerance

    def log_loss(self, weights=None):
        return metrics.log_loss(self.labels, self.probabilities, sample_weight=weights)


@pytest.fixture(params=[4, 1], ids=["four_classes", "one_logit"])
def classifier(request, binaries, tmp_path):
    return Classifier(binaries, tmp_path, outputs=request.param)


def test_accuracy(classifier):
    classifier.assert_metric("accuracy", metrics.accuracy_score(classifier.labels, classifier.predicted))


def test_balanced_accuracy(classifier):
    expected = metrics.balanced_accuracy_score(classifier.labels, classifier.predicted)
    classifier.assert_metric("balanced-accuracy", expected)


def test_f1(classifier):
    average = "binary" if classifier.is_binary else "macro"
    classifier.assert_metric("f1", metrics.f1_score(classifier.labels, classifier.predicted, average=average))


def test_auc(classifier):
    if classifier.is_binary:
        classifier.assert_metric("auc", metrics.roc_auc_score(classifier.labels, classifier.probabilities[:, 1]))
    else:
        expected = metrics.roc_auc_score(classifier.labels, classifier.probabilities, multi_class="ovr")
        # Rounding may part probabilities that tie.
        classifier.assert_metric("auc", expected, tolerance=1e-3)


def test_loss(classifier):
    classifier.assert_metric("loss", classifier.log_loss())


def test_loss_with_balanced_classes(classifier):
    weights = compute_sample_weight("balanced", classifier.labels)
    classifier.assert_metric("loss --class-weights balanced", classifier.log_loss(weights))


def test_loss_with_class_and_sample_weights(classifier):
    class_weights = np.arange(1, classifier.classes + 1)
    expected = classifier.log_loss(class_weights[classifier.labels] * classifier.sample_weights)
    listed = ",".join(map(str, class_weights))
    classifier.assert_metric(f"loss --class-weights {listed}", expected, data="weighted.npz")


def test_perplexity(binaries, tmp_path):
    classifier = Classifier(binaries, tmp_path, outputs=4)
    classifier.assert_metric("perplexity", np.exp(classifier.log_loss()))
