"""Feeds inputs that are no batch, and a file for each sample. onnxruntime, run sample by sample, is the judge."""

import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node

from tests.python.support.arrays import relative_error
from tests.python.support.graphs import float_model

COUNT = 12
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def dense(inputs, outputs, before=(), after=(), constants=None):
    """Builds a model around `h = Relu(a @ w)`, which takes 8 features to 4."""
    nodes = [*before, make_node("MatMul", ["a", "w"], ["p"]), make_node("Relu", ["p"], ["h"]), *after]
    return float_model("inputs", nodes, inputs, outputs, {"w": normal(8, 4), **(constants or {})})


def scaled(x, setting, y):
    """Builds a model whose input is multiplied by the sum of a setting."""
    before = [make_node("ReduceSum", ["s"], ["gain"], keepdims=0), make_node("Mul", ["x", "gain"], ["a"])]
    return dense({"s": setting, "x": x}, {"y": y}, before, [make_node("Identity", ["h"], ["y"])])


def plain(x, y):
    return dense({"a": x}, {"h": y})


def streaming(batch):
    """Builds a model with a state of `[2, batch, 4]`, and an integer rate."""
    before = [make_node("Cast", ["rate"], ["gain"], to=TensorProto.FLOAT), make_node("Mul", ["x", "gain"], ["a"])]
    after = [make_node("Add", ["h", "state"], ["next"]), make_node("ReduceMean", ["next"], ["y"], axes=[0], keepdims=0)]
    inputs = {"x": [batch, 8], "state": [2, batch, 4], "rate": []}
    model = dense(inputs, {"y": [batch, 4], "next": [2, batch, 4]}, before, after)
    model.graph.input[2].type.tensor_type.elem_type = TensorProto.INT64
    return model


class Job:
    """A folder with a model, and the commands on it."""

    def __init__(self, binaries, folder):
        self.binaries = binaries
        self.folder = folder

    def qat(self, command):
        return self.binaries.qat(*command.split(), "--threads", 1, cwd=self.folder)

    def refusal(self, command):
        words = [str(self.binaries.folder / "qat"), *command.split()]
        done = subprocess.run(words, capture_output=True, text=True, cwd=self.folder)
        assert done.returncode == 1, done.stderr
        return done.stderr

    def path(self, name):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def reference(self, feeds, name="model.onnx"):
        """Returns each output of each feed, by name."""
        session = onnxruntime.InferenceSession(self.path(name))
        results = [session.run(None, feed) for feed in feeds]
        return {info.name: [result[at] for result in results] for at, info in enumerate(session.get_outputs())}

    def run(self, data, flags=""):
        self.qat(f"run model.onnx --data {data} --out out.npz {flags}")
        return dict(np.load(self.path("out.npz")))

    def check(self, model, data, feeds, join=np.concatenate, trains=False):
        """Compares `qat run` with the reference, and returns its outputs. `join` is None for uneven outputs."""
        onnx.save(model, self.path("model.onnx"))
        if isinstance(data, dict):
            np.savez(self.path("data.npz"), **data)
            data = "data.npz"
        name, expected = next(iter(self.reference(feeds).items()))
        wanted = {name: join(expected)} if join else {f"{name}/{at}": own for at, own in enumerate(expected)}
        for flags in ("", "--batch-size 5"):
            outputs = self.run(data, flags)
            for key, array in wanted.items():
                assert outputs[key].shape == array.shape
                np.testing.assert_allclose(outputs[key], array, rtol=1e-4, atol=1e-4)
        if trains:
            self.qat(f"finetune model.onnx --data {data} --out trained.onnx --steps 4 --reduce-range --accumulate 2")
            trained = self.reference(feeds, "trained.onnx")[name]
            assert relative_error(*(np.concatenate(own, axis=None) for own in (trained, expected))) < 0.05
        return outputs


@pytest.fixture
def job(binaries, tmp_path):
    return Job(binaries, tmp_path)


@pytest.mark.parametrize("batch", ["n", 1])
@pytest.mark.parametrize(
    ("declared", "given"),
    [([3], (3,)), ([3], (COUNT, 3)), ([1], (COUNT,)), ([1], ()), ([], (COUNT,)), ([], (1,)), ([1, 3], (3,))],
)
def test_a_setting_is_given_once_or_for_each_sample(job, batch, declared, given):
    x = normal(COUNT, 8)
    setting = RANDOM.integers(1, 3, given).astype(np.float32)
    each = setting if given[:1] == (COUNT,) else [setting] * COUNT
    feeds = [{"x": x[[at]], "s": np.array(each[at]).reshape(declared)} for at in range(COUNT)]
    job.check(scaled([batch, 8], declared, [batch, 4]), {"x": x, "s": setting}, feeds, trains=batch == "n")


@pytest.mark.parametrize("batch", ["batch", None, 1])
@pytest.mark.parametrize("form", ["as declared", "samples first", "stacked feeds", "files"])
def test_a_state_has_its_batch_second(job, batch, form):
    x, state, rate = normal(COUNT, 8), normal(2, COUNT, 4), np.arange(COUNT) // 7 + 1
    feeds = [{"x": x[[at]], "state": state[:, [at]], "rate": np.array(rate[at])} for at in range(COUNT)]
    for at, feed in enumerate(feeds):
        np.savez(job.path(f"files/{at}.npz"), **feed, text="unused")
    data = {
        "as declared": {"x": x, "state": state, "rate": rate},
        "samples first": {"x": x, "state": state.swapaxes(0, 1), "rate": rate},
        "stacked feeds": {name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]},
        "files": "files",
    }[form]
    outputs = job.check(streaming(batch), data, feeds, trains=form == "samples first")
    np.testing.assert_allclose(outputs["next"], np.concatenate(job.reference(feeds)["next"], 1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(8,), (5, 8), (3, 2, 8)])
def test_a_model_without_a_batch_axis_takes_a_stack(job, shape):
    x = normal(COUNT, *shape)
    job.check(plain(shape, [*shape[:-1], 4]), {"a": x}, [{"a": own} for own in x], np.stack, trains=True)


def test_the_loss_of_uneven_samples_is_the_mean_over_their_terms(job):
    onnx.save(plain(["n", "length", 8], ["n", "length", 4]), job.path("model.onnx"))
    samples = [{"a": normal(2 + at % 5, 8), "labels": RANDOM.integers(0, 4, 2 + at % 5)} for at in range(COUNT)]
    for at, sample in enumerate(samples):
        np.savez(job.path(f"files/{at}.npz"), **sample)
    logits = np.concatenate(job.reference([{"a": sample["a"][None]} for sample in samples])["h"], 1)[0]
    labels = np.concatenate([sample["labels"] for sample in samples])
    loss = np.mean(np.logaddexp.reduce(logits, 1) - logits[np.arange(len(labels)), labels])
    scores = job.binaries.qat_json("eval", "model.onnx", "--data", "files", cwd=job.folder)
    assert scores["loss"] == pytest.approx(loss, rel=1e-5)
    assert scores["accuracy"] == pytest.approx(np.mean(logits.argmax(1) == labels))


def save_tensor(path, array, name=""):
    onnx.save_tensor(numpy_helper.from_array(array, name), path)


FILE_FORMS = {
    "npy": lambda job, at, x: np.save(job.path(f"files/{at}.npy"), x),
    "npy without the batch axis": lambda job, at, x: np.save(job.path(f"files/clip-{at}.npy"), x[0]),
    "npz": lambda job, at, x: np.savez_compressed(job.path(f"files/{at}.npz"), x),
    "raw": lambda job, at, x: x.tofile(job.path(f"files/{at}.raw")),
    "a folder for the input": lambda job, at, x: np.save(job.path(f"files/a/{at}.npy"), x),
    "a folder for each sample": lambda job, at, x: x.tofile(job.path(f"files/{at}/a.bin")),
    "zoo": lambda job, at, x: save_tensor(job.path(f"files/test_data_set_{at}/input_0.pb"), x),
}


@pytest.mark.parametrize("form", FILE_FORMS)
@pytest.mark.parametrize("is_uneven", [False, True])
def test_a_file_for_each_sample(job, form, is_uneven):
    feeds = [{"a": normal(1, 3 + is_uneven * (at // 2 % 3), 8)} for at in range(COUNT)]
    for at, feed in enumerate(feeds):
        FILE_FORMS[form](job, at, feed["a"])
    model = plain(["n", "length", 8], ["n", "length", 4])
    job.check(model, "files", feeds, None if is_uneven else np.concatenate, trains=form == "raw")


@pytest.mark.parametrize("form", ["named", "unnamed", "numbered files", "list"])
def test_several_inputs_in_files(job, form):
    feeds = [{"s": normal(3), "x": normal(1, 8)} for _ in range(COUNT)]
    for at, feed in enumerate(feeds):
        for number, (name, array) in enumerate(feed.items()):
            if form == "named":
                save_tensor(job.path(f"files/test_data_set_{at}/input_{1 - number}.pb"), array, name)
            elif form == "unnamed":
                save_tensor(job.path(f"files/test_data_set_{at}/input_{number}.pb"), array)
                save_tensor(job.path(f"files/test_data_set_{at}/output_0.pb"), normal(1, 4))
            else:
                array.tofile(job.path(f"files/{name}_{at}.raw"))
    job.path("list.txt").write_text("".join(f"x:=files/x_{at}.raw s:=files/s_{at}.raw\n" for at in range(COUNT)))
    job.check(scaled(["n", 8], [3], ["n", 4]), "list.txt" if form == "list" else "files", feeds)


def test_labels_beside_the_files_follow_the_numbers_in_their_names(job):
    onnx.save(plain(["n", 8], ["n", 4]), job.path("model.onnx"))
    x = normal(COUNT, 8)
    for at, sample in enumerate(x):
        np.save(job.path(f"files/{at}.npy"), sample)
    np.save(job.path("files/labels.npy"), job.reference([{"a": x}])["h"][0].argmax(1))
    assert job.binaries.qat_json("eval", "model.onnx", "--data", "files", cwd=job.folder)["accuracy"] == 1


def test_unclear_files_are_refused(job):
    onnx.save(scaled(["n", 8], [3], ["n", 4]), job.path("model.onnx"))
    np.savez(job.path("data.npz"), x=normal(COUNT, 8), s=normal(5))
    assert "'s' has shape [5], but the model needs [3]" in job.refusal("run model.onnx --data data.npz --out o.npz")

    onnx.save(plain(["n", 8], ["n", 4]), job.path("model.onnx"))
    for at in range(3):
        np.zeros(8, np.float64 if at == 2 else np.float32).tofile(job.path(f"raw/{at}.raw"))
    assert "2.raw has 64 bytes" in job.refusal("run model.onnx --data raw --out o.npz")
    for name in ("images", "masks"):
        np.save(job.path(f"named/{name}.npy"), normal(COUNT, 8))
    assert "no array named 'a'" in job.refusal("run model.onnx --data named --out o.npz")
