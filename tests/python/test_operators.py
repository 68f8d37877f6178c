"""Runs all of ONNX's own operator tests on numeric tensors through `qat run`. Each must pass, unless it is listed."""

import fnmatch
import subprocess
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from tests.python.support.arrays import Arrays

# The inputs that must be constants, as exporters store them. ONNX's cases feed them, so they are stored here.
SETTINGS = {"axes", "axis", "block_shape"}
# The operators whose later inputs decide a shape. Each of their cases also runs with those stored, in a single plan.
SHAPING = {"Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "Trilu"}
# The oldest opset that qat reads. The operators of older cases did not change before it.
MIN_OPSET = 7
MIN_SHARE = 0.95
# The cases that `qat run` must refuse, as patterns of their names, and what its message must say.
REFUSED = {
    "adagrad*": "not supported",
    "adam*": "not supported",
    "*momentum*": "not supported",
    "ai_onnx_ml_array_feature_extractor": "not supported",
    "ai_onnx_ml_tree_ensemble_*": "not supported",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "disagree",
    "batchnorm_*_training_mode": "3 outputs",
    "bitcast_*float64*": "computed as a float32",
    "dequantizepacked_*": "not supported",
    "image_decoder_*": "not supported",
    "flexattention*": "not supported",
    "linear_attention_*": "not supported",
    "optional_get_element_optional_tensor": "not a tensor",
    "optional_has_element_optional_input": "not a tensor",
    "optional_has_element_tensor_input": "not a tensor",
    "scan_sum": "lacks input 0",
    "training_dropout*": "must follow from constants",
}
# The same for cases whose operator is spelled out as its function body. Each has an If whose branches cannot be merged.
REFUSED_EXPANDED = [
    "affine_grid_3d_align_corners",
    "linear_attention_*_length_0",
    "logcumsumexp_empty_*",
    "*pack_empty*",
]
# The cases that run, but have other results.
DIFFERENT = {
    # They expect one draw of numpy's random numbers.
    "bernoulli*",
    # Every float is computed as a float32.
    "log1p_near_negative_one_float64",
}


@dataclass
class Case:
    """A model, its inputs, and the outputs that ONNX expects."""

    name: str
    model: onnx.ModelProto
    feeds: Arrays
    expected: Arrays

    def matches(self, pattern):
        return fnmatch.fnmatchcase(self.name, pattern)

    def refusal(self):
        """Returns what the message must say, if the case must be refused."""
        if any(self.matches(f"{pattern}_expanded") for pattern in REFUSED_EXPANDED):
            return "takes a branch of an If"
        listed = (text for pattern, text in REFUSED.items() if self.matches(pattern))
        return None if "_expanded" in self.name else next(listed, None)

    def must_pass(self):
        return self.refusal() is None and not any(map(self.matches, DIFFERENT))

    def storing(self, names, suffix=""):
        """Returns the case with those of these inputs that it has as initializers."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        feeds = dict(self.feeds)
        for info in [info for info in model.graph.input if info.name in names]:
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(info.name), info.name))
            model.graph.input.remove(info)
        return Case(self.name + suffix, model, feeds, self.expected)


def is_numeric(array):
    """Whether it is a tensor of one of numpy's own types of numbers."""
    return isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1


def all_cases():
    with warnings.catch_warnings(action="ignore"):
        originals = collect_testcases(None)
    for original in originals:
        model = original.model
        inputs, outputs = original.data_sets[0]
        if not all(map(is_numeric, (*inputs, *outputs))):
            continue
        opset = model.opset_import[0]
        if not opset.domain and opset.version < MIN_OPSET:
            opset.version = MIN_OPSET
        feeds = {info.name: np.asarray(array) for info, array in zip(model.graph.input, inputs)}
        expected = {info.name: array for info, array in zip(model.graph.output, outputs)}
        yield Case(original.name.removeprefix("test_"), model, feeds, expected).storing(SETTINGS)


CASES = list(all_cases())
STORED = [
    case.storing(list(case.feeds)[1:], "-stored")
    for case in CASES
    if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in SHAPING
]


def qat_run(binaries, case, folder):
    """Runs a case, whose outputs go to out.npz in the folder."""
    onnx.save(case.model, folder / "model.onnx")
    np.savez(folder / "in.npz", **case.feeds)
    command = [binaries.folder / "qat", "run", "model.onnx", "--data", "in.npz", "--out", "out.npz"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


def name_of(case):
    return case.name


def test_the_lists_name_only_what_has_cases_and_leave_enough():
    assert all(any(case.matches(pattern) for case in CASES) for pattern in (*REFUSED, *DIFFERENT))
    assert sum(case.must_pass() for case in CASES) >= MIN_SHARE * len(CASES)


@pytest.mark.parametrize("case", [case for case in CASES + STORED if case.must_pass()], ids=name_of)
def test_outputs_are_as_expected(binaries, tmp_path, case):
    done = qat_run(binaries, case, tmp_path)
    assert done.returncode == 0, done.stderr
    actual = np.load(tmp_path / "out.npz")
    for name, expected in case.expected.items():
        assert actual[name].shape == expected.shape
        assert actual[name].dtype == expected.dtype
        # ONNX rounds a float16 after each operation, and we only at the end.
        relative, absolute = (1e-2, 2e-4) if expected.dtype == np.float16 else (1e-3, 1e-5)
        assert np.allclose(actual[name], expected, rtol=relative, atol=absolute, equal_nan=True), name


@pytest.mark.parametrize("case", [case for case in CASES if case.refusal()], ids=name_of)
def test_a_refusal_gives_its_reason(binaries, tmp_path, case):
    done = qat_run(binaries, case, tmp_path)
    assert done.returncode == 1, done.stderr
    assert case.refusal() in done.stderr
