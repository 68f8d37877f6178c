"""Compares the package's four jobs with the commands, and checks that they behave as a Python library should."""

import io
import logging
import os
import pickle
import signal
import sys
import threading
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_qat
from onnx_qat import errors
from tests.python.recording import make_keywords
from tests.python.support import speech_models
from tests.python.support.commands import run
from tests.python.support.mnist import predict, read_digits
from tests.python.support.paths import ARTIFACTS, REPOSITORY
from tests.python.support.peer import outputs_of

FLOAT = ARTIFACTS / "mnist/float.onnx"
QUANTIZED = ARTIFACTS / "mnist/model.onnx"
IMAGES, LABELS = (array[:400] for array in read_digits(ARTIFACTS / "mnist", "train"))
ARRAYS = {"input": IMAGES, "labels": LABELS}


def batches(size=50):
    return [(IMAGES[start : start + size], LABELS[start : start + size]) for start in range(0, len(IMAGES), size)]


def shuffled(seed):
    order = np.random.default_rng(seed).permutation(len(IMAGES))
    return ({"input": IMAGES[part], "labels": LABELS[part]} for part in np.split(order, 8))


class Reader:
    def __init__(self):
        self.rewind()

    def rewind(self):
        self.rest = iter(batches())

    def get_next(self):
        batch = next(self.rest, None)
        return batch and dict(zip(ARRAYS, batch, strict=True))


class Samples:
    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return IMAGES[index], int(LABELS[index])


class Exported:
    """A tensor that offers only DLPack."""

    def __init__(self, array):
        self.array = array.copy()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


FORMS = {
    "dict": lambda: ARRAYS,
    "tuple": lambda: (IMAGES, LABELS),
    "list": lambda: [IMAGES, LABELS],
    "nested": lambda: ((IMAGES,), LABELS.tolist()),
    "list of batches": batches,
    "other names": lambda: [{"x": x, "label": y, "file": ["a.png"] * len(y)} for x, y in batches()],
    "generator": lambda: (list(batch) for batch in batches(64)),
    "reader": Reader,
    "dataset": Samples,
    "dlpack": lambda: [[Exported(x), Exported(y)] for x, y in batches()],
    "rows": lambda: [{"input": x.tolist(), "label": int(y), "file": "a.png"} for x, y in zip(IMAGES, LABELS)],
    "dict and labels": lambda: [({"input": x}, y) for x, y in batches()],
}


def weights(path):
    return {tensor.name: tensor.SerializeToString() for tensor in onnx.load(path).graph.initializer}


@pytest.fixture
def npz(tmp_path):
    np.savez(tmp_path / "digits.npz", **ARRAYS)
    return tmp_path / "digits.npz"


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_what_a_file_does(form, binaries, npz, tmp_path):
    theirs = binaries.qat_json("quantize", FLOAT, "--data", npz, "--out", tmp_path / "a.onnx", "--weights", "int4")
    ours = onnx_qat.quantize(FLOAT, data=FORMS[form](), out=tmp_path / "b.onnx", weights="int4")
    assert weights(tmp_path / "b.onnx") == weights(tmp_path / "a.onnx")
    assert ours.keys() >= theirs.keys()
    scores = onnx_qat.evaluate(FLOAT, data=FORMS[form]())
    assert (scores["samples"], scores["accuracy"]) == (400, pytest.approx((predict(FLOAT, IMAGES) == LABELS).mean()))


def test_recordings_in_memory_give_what_their_files_do(binaries, tmp_path):
    model = speech_models.write_ctc_model(tmp_path / "float")
    texts = speech_models.write_melodies(tmp_path / "audio", 6)
    speech_models.write_metadata(tmp_path / "audio", texts)
    expected = binaries.qat_json("eval", model, "--data", tmp_path / "audio")["loss"]

    def rows(convert):
        for path, text in zip(sorted((tmp_path / "audio").glob("*.wav")), texts, strict=True):
            with wave.open(str(path)) as file:
                levels = np.frombuffer(file.readframes(file.getnframes()), np.int16)
                audio = {"array": convert(levels), "sampling_rate": file.getframerate()}
            yield {"file": "gone.flac", "audio": audio, "text": text}

    for convert in (np.copy, lambda levels: levels / 32768):
        assert onnx_qat.evaluate(model, rows(convert))["loss"] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(errors.InvalidDataError, match="item 0 of `data`: its 'array' must be one channel"):
        onnx_qat.evaluate(model, rows(lambda levels: levels * np.nan))


def test_a_model_is_a_path_bytes_or_a_proto(binaries):
    model = onnx.load(QUANTIZED)
    before = model.SerializeToString()
    for given in (QUANTIZED, str(QUANTIZED), before, model):
        assert onnx_qat.inspect(given) == binaries.qat_json("inspect", QUANTIZED)
    assert model.SerializeToString() == before


def test_finetune_gives_what_the_command_does(binaries, npz, tmp_path):
    flags = ["--steps", 40, "--lr", 1e-3, "--layer", "*fc1*=int2", "--keep-best=false"]
    binaries.qat("finetune", FLOAT, "--data", npz, "--out", tmp_path / "a.onnx", *flags)
    options = {"steps": 40, "lr": 1e-3, "layer": {"*fc1*": "int2"}, "keep_best": False, "report": tmp_path / "b.html"}
    result = onnx_qat.finetune(onnx.load(FLOAT), data=iter(batches()), out=tmp_path / "b.onnx", **options)
    assert weights(tmp_path / "b.onnx") == weights(tmp_path / "a.onnx")
    assert {path.name for path in tmp_path.iterdir()} == {"a.onnx", "b.onnx", "b.html", "digits.npz"}
    assert "onnxruntime" in repr(result)
    assert "&lt;table" in result._repr_html_()
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


def test_an_endless_loader_is_read_as_far_as_needed(tmp_path, caplog):
    def endless():
        while True:
            yield from batches()

    onnx_qat.quantize(FLOAT, data=endless(), out=tmp_path / "a.onnx", calibration_samples=80)
    assert "took the first 100 samples of `data`" in caplog.text


def test_a_long_dataset_is_sampled_from_end_to_end(tmp_path):
    read = []

    class Long:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            read.append(index)
            return np.broadcast_to(IMAGES[0], (1000, 784))

    onnx_qat.quantize(FLOAT, data=Long(), out=tmp_path / "a.onnx", calibration_samples=16)
    assert len(read) < 30 and max(read) > 0.9 * 10**9


def test_a_reader_can_be_used_twice_but_a_spent_iterator_is_named():
    reader = Reader()
    reader.get_next()
    assert [onnx_qat.evaluate(FLOAT, data=reader)["samples"] for _ in range(2)] == [400, 400]
    with pytest.raises(errors.InvalidDataError, match="`data`: it has no samples"):
        onnx_qat.evaluate(FLOAT, data=iter([]))


def test_a_metric_is_a_function_also_for_max_drop(tmp_path):
    def recall_of_fives(outputs, data):
        return (outputs["logits"].argmax(1) == 5)[data["labels"] == 5].mean()

    def logits(path, images):
        return outputs_of(path, {"input": images}, optimized=True)["logits"]

    def closeness(outputs, data):
        return -abs(outputs["logits"] - logits(FLOAT, data["input"])).mean()

    recall = (predict(FLOAT, IMAGES) == 5)[LABELS == 5].mean()
    assert onnx_qat.evaluate(FLOAT, ARRAYS, metric=recall_of_fives)["value"] == recall
    distances = []
    for points in (10, 1000):
        onnx_qat.quantize(FLOAT, ARRAYS, tmp_path / "a.onnx", eval_data=batches(), metric=closeness, max_drop=points)
        distances.append(abs(logits(tmp_path / "a.onnx", IMAGES) - logits(FLOAT, IMAGES)).mean())
    assert distances[0] <= 0.1 < distances[1]


@pytest.mark.parametrize("job", [onnx_qat.quantize, onnx_qat.finetune])
def test_the_users_exception_comes_back_as_itself(job, tmp_path):
    mine = OSError("mine")

    def loader():
        yield from batches()[:2]
        raise mine

    def metric(outputs, data):
        raise mine

    for options in ({"data": loader()}, {"data": batches(), "metric": metric}):
        with pytest.raises(OSError) as raised:
            job(FLOAT, out=tmp_path / "a.onnx", **options)
        assert raised.value is mine
    assert not (tmp_path / "a.onnx").exists()


def test_ctrl_c_leaves_a_run_that_resumes_with_its_own_batches(tmp_path):
    options = {"steps": 1500, "batch_size": 8, "weights": "int4", "metrics": tmp_path / "steps.jsonl"}
    onnx_qat.finetune(FLOAT, shuffled(0), tmp_path / "calm.onnx", **options)
    options["metrics"].unlink()

    def interrupt():
        # That this thread runs also shows that the job has released the GIL.
        while not options["metrics"].exists() or not options["metrics"].stat().st_size:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    # A process that a shell has started in the background ignores the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        onnx_qat.finetune(FLOAT, shuffled(0), tmp_path / "cut.onnx", **options)
    assert not (tmp_path / "cut.onnx").exists()
    with pytest.raises(errors.ConflictError, match="`resume`"):
        onnx_qat.finetune(FLOAT, shuffled(1), tmp_path / "cut.onnx", **options)
    onnx_qat.finetune(FLOAT, shuffled(2), tmp_path / "cut.onnx", resume=True, **options)
    assert weights(tmp_path / "cut.onnx") == weights(tmp_path / "calm.onnx")
    assert {path.name for path in tmp_path.iterdir()} == {"calm.onnx", "cut.onnx", "steps.jsonl"}


def test_calls_on_two_threads_do_not_affect_each_other(tmp_path):
    settings = [{"weights": "int4", "threads": 1, "seed": 1}, {"weights": "int8", "threads": 2, "per_tensor": True}]

    def job(name, options):
        onnx_qat.finetune(FLOAT, batches(), tmp_path / name, steps=30, keep_best=False, **options)
        return weights(tmp_path / name)

    alone = list(map(job, "ab", settings))
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(job, "cd", settings)) == alone
    assert alone[0] != alone[1]


def test_notes_go_to_the_log_and_a_bar_to_a_terminal(tmp_path, caplog, capfd, monkeypatch):
    with caplog.at_level(logging.INFO, "onnx_qat"):
        onnx_qat.finetune(QUANTIZED, ARRAYS, tmp_path / "a.onnx", steps=3, weights="int4")
    assert "quantized already" in caplog.text and "step 3/3" in caplog.text
    assert capfd.readouterr() == ("", "")

    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    onnx_qat.finetune(QUANTIZED, ARRAYS, tmp_path / "b.onnx", steps=3)
    assert "] 3/3" in terminal.getvalue() and terminal.getvalue().endswith(" \r")


MISTAKES = {
    "did you mean `weights`": (errors.InvalidOptionError, {"weigths": "int4"}),
    "'int5' for `weights`": (errors.InvalidOptionError, {"weights": "int5"}),
    "`exclude` cannot take a object": (errors.InvalidOptionError, {"exclude": object()}),
    "`model` is a int": (errors.InvalidModelError, {"model": 3}),
    "`model`": (errors.InvalidModelError, {"model": b"no model"}),
    "absent.onnx": (errors.IoError, {"model": "absent.onnx"}),
    "a int is no data": (errors.InvalidDataError, {"data": 3}),
    "`data`.*783": (errors.InvalidDataError, {"data": IMAGES[:, 1:]}),
    "`data`.*NaN": (errors.InvalidDataError, {"data": [IMAGES * np.nan]}),
    "item 1 of `data`: it has the arrays": (errors.InvalidDataError, {"data": [ARRAYS, {"input": IMAGES}]}),
    "item 0 of `data`: it has 3 arrays": (errors.InvalidDataError, {"data": [(IMAGES, LABELS, LABELS)]}),
    "'y' has the shape": (errors.InvalidDataError, {"data": [(IMAGES, LABELS[1:])]}),
    "`metric` must return one number": (errors.InvalidOptionError, {"metric": lambda outputs, data: None}),
    "'labels' holds <U": (errors.InvalidDataError, {"data": {"input": IMAGES, "labels": LABELS.astype(str)}}),
}


@pytest.mark.parametrize("job", [onnx_qat.quantize, onnx_qat.finetune])
@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_leaves_nothing(job, message, tmp_path):
    kind, options = MISTAKES[message]
    with pytest.raises(kind, match=message):
        job(**{"model": FLOAT, "data": batches(), "out": tmp_path / "a.onnx", **options})
    assert not list(tmp_path.iterdir())


def test_the_keywords_types_and_docstrings_follow_the_flags():
    assert make_keywords.PATH.read_text() == make_keywords.source(), "run tests.python.recording.make_keywords"
    assert "calibration_samples: " in onnx_qat.quantize.__doc__


def test_the_example_and_the_commands_run(tmp_path):
    printed = run(sys.executable, REPOSITORY / "examples/mnist.py", cwd=tmp_path).splitlines()
    before, after = (float(line.split()[3].rstrip("%")) for line in printed[-2:])
    assert "'input' is missing" in printed[0] and after > before + 2
    scripts = Path(sys.executable).parent
    run(scripts / "qat-gen", QUANTIZED, "--out", tmp_path / "artifacts")
    assert "zero point created" in run(scripts / "qat", "inspect", tmp_path / "artifacts")
