"""Checks recordings, encoder-decoder folders and CTC models against numpy, onnxruntime and transformers."""

import functools
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from tests.python.support import speech_models as models
from tests.python.support.commands import Binaries
from tests.python.support.graphs import float_model
from tests.python.support.speech_models import CACHES, DECODERS, END, START, VOCABULARY, WIDTH, run

Feeds = dict[str, np.ndarray]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


def our_features(binaries: Binaries, folder: Path, data: str, shape: list[int | str]) -> np.ndarray:
    """Returns what a model in this folder gets of some recordings."""
    nodes = [helper.make_node("Identity", ["x"], ["y"])]
    onnx.save(float_model("same", nodes, {"x": ["n", *shape]}, {"y": ["n", *shape]}, {}), folder / "same.onnx")
    binaries.qat("run", folder / "same.onnx", "--data", data, "--out", "features.npz")
    (folder / "same.onnx").unlink()
    return np.load("features.npz")["y"]


def noisy_chirp(seconds: float) -> np.ndarray:
    time = np.arange(int(seconds * models.RATE)) / models.RATE
    return 0.3 * np.sin(600 * time**2) + np.random.default_rng(0).normal(0.01, 0.01, len(time))


def test_log_mel_features_follow_their_definition(binaries: Binaries) -> None:
    folder = models.write_encoder_decoder(Path("float"), hears=True)
    samples = np.pad(models.write_wav(Path("a.wav"), noisy_chirp(1.5)), (0, 8000))
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), 18)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    bins = np.fft.rfftfreq(400, 1 / models.RATE)
    filters = [np.interp(bins, edges[at : at + 3], [0, 2 / (edges[at + 2] - edges[at]), 0]) for at in range(16)]
    for ours, window in zip(our_features(binaries, folder, "a.wav", [16, 100]), samples.reshape(2, -1), strict=True):
        frames = np.lib.stride_tricks.sliding_window_view(np.pad(window, 200, "reflect"), 400)[:-1:160]
        power = np.abs(np.fft.rfft(frames * np.hanning(401)[:-1])) ** 2
        logs = np.log10(np.maximum(np.array(filters) @ power.T, 1e-10))
        np.testing.assert_allclose(ours, (np.maximum(logs, logs.max() - 8) + 4) / 4, atol=1e-5)


@pytest.mark.download
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("WhisperFeatureExtractor", {}),
        ("WhisperFeatureExtractor", {"feature_size": 128}),
        ("Wav2Vec2FeatureExtractor", {}),
        ("Wav2Vec2FeatureExtractor", {"do_normalize": False}),
    ],
)
def test_features_are_those_of_transformers(binaries: Binaries, kind: str, settings: dict[str, int]) -> None:
    import transformers

    extractor = getattr(transformers, kind)(**settings)
    extractor.save_pretrained("model")
    samples = models.write_wav(Path("a.wav"), noisy_chirp(7.3))
    theirs = extractor(samples, sampling_rate=models.RATE, return_tensors="np")[extractor.model_input_names[0]]
    ours = our_features(binaries, Path("model"), "a.wav", [*theirs.shape[1:-1], "length"])
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def write_data(binaries: Binaries, folder: Path, hears: bool, count: int = 40) -> tuple[str, list[Feeds]]:
    """Writes samples for an encoder, and returns their path and its inputs for each."""
    if hears:
        models.write_melodies(Path("audio"), count)
        return "audio", [{"input_features": own[None]} for own in our_features(binaries, folder, "audio", [16, 100])]
    random = np.random.default_rng(0)
    rows = [random.integers(3, VOCABULARY, (1, 3 + number % 7)) for number in range(count)]
    Path("texts.txt").write_text("".join(" ".join(f"w{id}" for id in row[0]) + "\n" for row in rows))
    return "texts.txt", [{"input_ids": row, "attention_mask": np.ones_like(row)} for row in rows]


def decoder_feeds(folder: Path, sample: Feeds) -> Feeds:
    feeds = {"encoder_hidden_states": run(folder / "encoder_model.onnx", **sample)[0]}
    return feeds | {"encoder_attention_mask": sample.get("attention_mask", np.ones(1))}


def logits_along(folder: Path, name: str, sample: Feeds, ids: np.ndarray) -> np.ndarray:
    """Returns the logits of one form of the decoder for these tokens, from a cache where it has one."""
    feeds = decoder_feeds(folder, sample)
    if name == DECODERS[0]:
        return run(folder / name, input_ids=ids, **feeds)[0]
    steps = []
    caches = [np.zeros((1, 0, WIDTH), np.float32)] * len(CACHES)
    for place in range(ids.shape[1]):
        feeds |= {f"past_key_values.0.{key}": cache for key, cache in zip(CACHES, caches)}
        file = DECODERS[0] if place == 0 and name == DECODERS[1] else name
        logits, *caches = run(folder / file, input_ids=ids[:, [place]], use_cache_branch=np.array([place > 0]), **feeds)
        steps.append(logits)
    return np.concatenate(steps, 1)


def greedy_ids(folder: Path, name: str, sample: Feeds) -> list[int]:
    ids = [START]
    while len(ids) <= 6 and ids[-1] != END:
        logits = logits_along(folder, name, sample, np.array([ids]))[0, -1]
        logits[START] = -np.inf
        ids.append(int(logits.argmax()))
    return ids


def distance(values: np.ndarray, reference: np.ndarray) -> float:
    return float(np.linalg.norm(values - reference) / np.linalg.norm(reference))


def assert_parts_agree(out: Path, source: Path, samples: list[Feeds], limit: float) -> None:
    """Checks the interfaces, and that all forms of the decoder are near the float model and alike."""
    names = sorted(path.name for path in source.iterdir())
    assert sorted(path.name for path in out.iterdir() if not path.name.startswith(".")) == names
    for path in source.glob("*.onnx"):
        ours, theirs = onnx.load(out / path.name), onnx.load(path)
        onnx.checker.check_model(ours)
        assert (ours.graph.input, ours.graph.output) == (theirs.graph.input, theirs.graph.output)
    decoders = [name for name in DECODERS if name in names]
    texts = [(sample, np.array([greedy_ids(source, decoders[0], sample)[:-1]])) for sample in samples[:3]]
    expected = np.concatenate([logits_along(source, decoders[0], *text) for text in texts], 1)
    found = [np.concatenate([logits_along(out, name, *text) for text in texts], 1) for name in decoders]
    error = distance(found[0], expected)
    assert 0 < error < limit
    assert all(distance(other, found[0]) < error / 4 for other in found[1:])


def tables(path: Path) -> list[np.ndarray]:
    stored = onnx.load(path).graph.initializer
    return [numpy_helper.to_array(tensor) for tensor in stored if np.prod(tensor.dims) == VOCABULARY * WIDTH]


@pytest.mark.usefixtures("engine_library")
@pytest.mark.parametrize(
    ("hears", "decoders", "flags", "limit"),
    [
        (True, DECODERS, [], 0.06),
        (False, DECODERS, [], 0.06),
        (False, DECODERS[2:], ["--weights", "int4"], 0.4),
    ],
)
def test_a_folder_is_quantized_as_one_model(
    binaries: Binaries, hears: bool, decoders: list[str], flags: list[str], limit: float
) -> None:
    source = models.write_encoder_decoder(Path("float"), hears, decoders)
    data, samples = write_data(binaries, source, hears)
    result = binaries.qat_json("quantize", source, "--data", data, "--out", "out", *flags)
    assert_parts_agree(Path("out"), source, samples, limit)
    assert result["quantized"]["bytes"] == sum(path.stat().st_size for path in Path("out").glob("*.onnx"))
    assert result["engine"] is not None
    states = [decoder_feeds(folder, samples[0])["encoder_hidden_states"] for folder in (Path("out"), source)]
    assert distance(*states) < limit
    stored = [tables(Path("out", name)) for name in [*decoders, *([] if hears else ["encoder_model.onnx"])]]
    assert all(len(own) == 1 and own[0].dtype == np.int8 and (own[0] == stored[0][0]).all() for own in stored)


def test_weights_alone_need_no_data(binaries: Binaries) -> None:
    source = models.write_encoder_decoder(Path("float"), hears=False)
    _, samples = write_data(binaries, source, hears=False)
    binaries.qat("quantize", source, "--out", "out", "--block-size", 16, "--weights", "int4")
    assert_parts_agree(Path("out"), source, samples, 0.4)


def error_rate(references: list, texts: list) -> float:
    @functools.cache
    def edits(a: tuple, b: tuple) -> int:
        if not a or not b:
            return len(a) + len(b)
        return min(edits(a[1:], b) + 1, edits(a, b[1:]) + 1, edits(a[1:], b[1:]) + (a[0] != b[0]))

    return sum(edits(tuple(a), tuple(b)) for a, b in zip(references, texts, strict=True)) / sum(map(len, references))


@pytest.mark.parametrize("hears", [True, False])
def test_error_rates_are_those_of_greedy_decoding_in_onnxruntime(binaries: Binaries, hears: bool) -> None:
    source = models.write_encoder_decoder(Path("float"), hears)
    data, samples = write_data(binaries, source, hears, count=10)
    written = [[f"w{id}" for id in greedy_ids(source, DECODERS[0], sample)[1:]] for sample in samples]
    references = [words[number % 3 :] + ["w5"] * (number % 2) for number, words in enumerate(written)]
    texts = [" ".join(words) for words in references]
    if hears:
        models.write_metadata(Path(data), texts)
    else:
        rows = [f"{line},{text}\n" for line, text in zip(Path(data).read_text().splitlines(), texts)]
        Path(data := "pairs.csv").write_text("".join(["text,target\n", *rows]))
    scores = binaries.qat_json("eval", source, "--data", data, "--metric", "wer")
    assert scores["value"] == scores["wer"] == pytest.approx(error_rate(references, written))
    assert scores["cer"] == pytest.approx(error_rate(texts, [" ".join(words) for words in written]))

    losses = []
    for sample, words in zip(samples, references):
        ids = np.array([[START, *(int(word[1:]) for word in words), END]])
        logits = logits_along(source, DECODERS[0], sample, ids[:, :-1])[0]
        losses += list(np.logaddexp.reduce(logits, 1) - logits[np.arange(len(logits)), ids[0, 1:]])
    assert scores["loss"] == pytest.approx(np.mean(losses), rel=1e-4)


def test_training_reaches_the_encoder_and_every_form_of_the_decoder(binaries: Binaries) -> None:
    source = models.write_encoder_decoder(Path("float"), hears=True)
    data, samples = write_data(binaries, source, hears=True)
    flags = ["--data", data, "--eval-data", data, "--weights", "int4"]
    binaries.qat("quantize", source, *flags, "--out", "rounded")
    result = binaries.qat_json("finetune", source, *flags, "--steps", 30, "--lr", 1e-3, "--out", "out")
    assert result["trained"]["evaluation"]["kl_divergence"] < result["quantized"]["evaluation"]["kl_divergence"]
    assert_parts_agree(Path("out"), source, samples, 0.4)
    states = [decoder_feeds(Path(name), samples[0])["encoder_hidden_states"] for name in ("out", "rounded")]
    assert distance(*states) > 1e-3
    again = binaries.qat_json("eval", "out", "--data", data, "--float-model", source)
    assert again["kl_divergence"] == pytest.approx(result["trained"]["evaluation"]["kl_divergence"], rel=1e-3)


def test_files_that_do_not_belong_together_are_refused_before_any_work(binaries: Binaries) -> None:
    source = models.write_encoder_decoder(Path("float"), hears=False)
    data, _ = write_data(binaries, source, hears=False)

    def refusal() -> str:
        words = [binaries.folder / "qat", "quantize", source, "--data", data, "--out", "out"]
        done = subprocess.run(words, capture_output=True, text=True)
        assert done.returncode == 1 and not Path("out").exists()
        return done.stderr

    other = onnx.load(source / DECODERS[1])
    weight = next(tensor for tensor in other.graph.initializer if tensor.dims == [WIDTH, WIDTH])
    weight.CopyFrom(numpy_helper.from_array(2 * numpy_helper.to_array(weight), weight.name))
    onnx.save(other, source / DECODERS[1])
    assert DECODERS[1] in refusal() and weight.name in refusal()
    (source / "generation_config.json").unlink()
    assert "decoder_start_token_id" in refusal()
    for name in DECODERS[::2]:
        (source / name).unlink()
    assert "neither decoder_model.onnx" in refusal()


def test_a_ctc_model_learns_its_transcripts(binaries: Binaries) -> None:
    source = models.write_ctc_model(Path("float"))
    texts = models.write_melodies(Path("audio"), 24)
    models.write_metadata(Path("audio"), texts)
    flags = ["--data", "audio", "--eval-data", "audio", "--steps", 150, "--lr", 1e-2, "--distill-weight", 0]
    result = binaries.qat_json("finetune", source, *flags, "--out", "out", "--artifacts", "artifacts")
    scores = result["trained"]["evaluation"]
    assert scores["cer"] < min(0.1, result["quantized"]["evaluation"]["cer"] / 3)

    written = []
    for path in sorted(Path("audio").glob("*.wav")):
        samples = our_features(binaries, source, str(path), ["length"])
        best = run(Path("out/model.onnx"), input_values=samples)[0][0].argmax(1)
        kept = best[np.diff(best, prepend=-1) != 0]
        written.append("".join(models.LETTERS[id] for id in kept).replace("<pad>", ""))
    assert error_rate(texts, written) == pytest.approx(scores["cer"], abs=0.03)
    onnxruntime.InferenceSession("artifacts/training_model.onnx")


def test_a_ctc_model_without_transcripts_is_compared_with_the_float_model(binaries: Binaries) -> None:
    source = models.write_ctc_model(Path("float"))
    models.write_melodies(Path("audio"), 8)
    scores = binaries.qat_json("quantize", source, "--data", "audio", "--out", "out")["quantized"]["evaluation"]
    assert scores["metric"] == "agreement" and scores["agreement"] > 0.9 and scores["cer"] < 0.3
    assert {path.name for path in source.iterdir()} < {path.name for path in Path("out").iterdir()}


def test_entity_f1_counts_whole_entities(binaries: Binaries) -> None:
    models.write_json(Path(), config={"id2label": {0: "O", 1: "B-X", 2: "I-X"}})
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    shape: list[int | str] = ["n", "words", 3]
    onnx.save(float_model("tagger", nodes, {"x": shape}, {"y": shape}, {"w": np.eye(3, dtype=np.float32)}), "m.onnx")
    # Of three entities, it finds one, and it marks a part of another.
    predicted = np.eye(3, dtype=np.float32)[[[1, 2, 0, 1], [0, 0, 0, 1]]]
    np.savez("d.npz", x=predicted, labels=np.array([[1, 2, 0, -100], [1, 0, 1, 2]]))
    assert binaries.qat_json("eval", "m.onnx", "--data", "d.npz", "--metric", "entity-f1")["entity_f1"] == 0.4
