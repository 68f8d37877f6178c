"""Small speech and encoder-decoder models in the folders that Optimum writes, and recordings for them."""

import json
import wave
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

WIDTH = 32
# The table is then just large enough to be quantized.
VOCABULARY = 2048
START = 1
END = 2
RATE = 16000
LETTERS = ["A", "B", "C", "|", "<pad>"]
CACHES = ["decoder.key", "decoder.value", "encoder.key", "encoder.value"]
DECODERS = ["decoder_model.onnx", "decoder_with_past_model.onnx", "decoder_model_merged.onnx"]


def declared(name: str, dtype: int, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, shape)


def floats(name: str, length: str, width: int = WIDTH) -> onnx.ValueInfoProto:
    return declared(name, TensorProto.FLOAT, "batch", length, width)


class Writer:
    """Writes one graph of a network. As in an export, only the values of its weights tell them across files."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}

    def op(self, kind: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"{self.prefix}{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def constant(self, value: np.ndarray) -> str:
        name = f"{self.prefix}constant_{len(self.constants)}"
        self.constants[name] = value
        return name

    def weight(self, key: str, *shape: int, scale: float = 1.0) -> np.ndarray:
        return np.random.default_rng(list(key.encode())).normal(0, scale, shape).astype(np.float32)

    def linear(self, x: str, key: str, depth: int = WIDTH, width: int = WIDTH) -> str:
        product = self.op("MatMul", x, self.constant(self.weight(key, depth, width, scale=depth**-0.5)))
        return self.op("Add", self.constant(self.weight(f"{key}.bias", width, scale=0.1)), product)

    def norm(self, x: str, key: str, output: str | None = None) -> str:
        # Gains that differ widely are worth equalizing. With one sign, a tied decoder would repeat its token.
        signs = np.sign(self.weight(f"{key}.signs", WIDTH))
        gains = self.constant(signs * np.exp(self.weight(key, WIDTH, scale=0.7)) / 2)
        biases = self.constant(self.weight(f"{key}.bias", WIDTH, scale=0.1))
        return self.op("LayerNormalization", x, gains, biases, output=output)

    def attend(self, x: str, keys: str, values: str, key: str, mask: str | None) -> str:
        scores = self.op("MatMul", self.linear(x, f"{key}.q"), self.op("Transpose", keys, perm=[0, 2, 1]))
        scores = self.op("Mul", scores, self.constant(np.array(WIDTH**-0.5, np.float32)))
        weights = self.op("Softmax", self.op("Add", scores, mask) if mask else scores, axis=-1)
        return self.linear(self.op("MatMul", weights, values), f"{key}.out")

    def feed_forward(self, x: str, key: str) -> str:
        hidden = self.op("Relu", self.linear(self.norm(x, f"{key}.norm"), f"{key}.up"))
        return self.op("Add", x, self.linear(hidden, f"{key}.down"))

    def table(self) -> np.ndarray:
        return self.weight("table", VOCABULARY, WIDTH, scale=0.4)

    def graph(self, inputs: Iterable[onnx.ValueInfoProto], outputs: Iterable[onnx.ValueInfoProto]) -> onnx.GraphProto:
        constants = [numpy_helper.from_array(value, name) for name, value in self.constants.items()]
        return helper.make_graph(self.nodes, "graph", list(inputs), list(outputs), constants)


def save(graph: onnx.GraphProto, path: Path) -> None:
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def encoder(hears: bool) -> onnx.GraphProto:
    """Takes log-mel features, or else tokens from the decoder's own table."""
    w = Writer()
    if hears:
        inputs = [declared("input_features", TensorProto.FLOAT, "batch", 16, 100)]
        x = w.op("Conv", "input_features", w.constant(w.weight("conv", WIDTH, 16, 4, scale=0.2)), strides=[4])
        x = w.op("Transpose", x, perm=[0, 2, 1])
    else:
        inputs = [declared(name, TensorProto.INT64, "batch", "source") for name in ("input_ids", "attention_mask")]
        x = w.op("Gather", w.constant(w.table()), "input_ids")
        marks = w.op("Unsqueeze", w.op("Cast", "attention_mask", to=TensorProto.FLOAT), w.constant(np.array([2])))
        x = w.op("Mul", x, marks)
    w.norm(w.feed_forward(x, "encoder"), "encoder.norm", output="last_hidden_state")
    return w.graph(inputs, [floats("last_hidden_state", "source")])


def decoder(hears: bool, has_past: bool, prefix: str = "") -> onnx.GraphProto:
    """Has one block, and an output layer that is tied to its table but stored apart."""
    w = Writer(prefix)
    inputs = [declared("input_ids", TensorProto.INT64, "batch", "length")]
    source_mask = None
    if not hears:
        inputs.append(declared("encoder_attention_mask", TensorProto.INT64, "batch", "source"))
        marks = w.op("Cast", "encoder_attention_mask", to=TensorProto.FLOAT)
        hidden = w.op(
            "Mul", w.op("Sub", marks, w.constant(np.array([1], np.float32))), w.constant(np.array([1e9], np.float32))
        )
        source_mask = w.op("Unsqueeze", hidden, w.constant(np.array([1])))
    x = w.op("Gather", w.constant(w.table()), "input_ids")
    normed = w.norm(x, "self.norm")
    caches = [w.linear(normed, "self.k"), w.linear(normed, "self.v")]
    causal_mask = None
    if has_past:
        inputs += [floats(f"past_key_values.0.{name}", "past" if "dec" in name else "source") for name in CACHES]
        caches = [w.op("Concat", f"past_key_values.0.{name}", new, axis=1) for name, new in zip(CACHES, caches)]
        caches += [f"past_key_values.0.{name}" for name in CACHES[2:]]
    else:
        inputs.append(floats("encoder_hidden_states", "source"))
        caches += [w.linear("encoder_hidden_states", key) for key in ("cross.k", "cross.v")]
        length = w.op("Shape", "input_ids", start=1)
        filled = w.op("Expand", w.constant(np.array([-1e9], np.float32)), w.op("Concat", length, length, axis=0))
        causal_mask = w.op("Trilu", filled, w.constant(np.array(1)))
    x = w.op("Add", x, w.attend(normed, caches[0], caches[1], "self", causal_mask))
    x = w.op("Add", x, w.attend(w.norm(x, "cross.norm"), caches[2], caches[3], "cross", source_mask))
    # The last two normalizations have equal weights, so only their order tells them apart.
    x = w.norm(w.feed_forward(x, "decoder"), "decoder.norm")
    w.op("MatMul", x, w.constant(w.table().T.copy()), output=f"{prefix}logits")
    outputs = [floats(f"{prefix}logits", "length", VOCABULARY)]
    for name, cache in zip(CACHES, caches):
        present = w.op("Identity", cache, output=f"{prefix}present.0.{name}")
        outputs.append(floats(present, "total" if "dec" in name else "source"))
    return w.graph(inputs, outputs)


def merged_decoder(hears: bool) -> onnx.GraphProto:
    """Holds both forms behind an If, with each weight once and outside."""
    branches = {"else_branch": decoder(hears, False, "whole/"), "then_branch": decoder(hears, True, "step/")}
    inputs = {info.name: info for branch in branches.values() for info in branch.input}
    shared: dict[tuple[object, ...], onnx.TensorProto] = {}
    for branch in branches.values():
        names = {own.name: shared.setdefault((*own.dims, own.raw_data), own).name for own in branch.initializer}
        for node in branch.node:
            node.input[:] = [names.get(name, name) for name in node.input]
    bodies: dict[str, Any] = {key: helper.make_graph(own.node, key, [], own.output) for key, own in branches.items()}
    outputs = list(decoder(hears, False).output)
    switch = declared("use_cache_branch", TensorProto.BOOL, 1)
    node = helper.make_node("If", [switch.name], [info.name for info in outputs], **bodies)
    return helper.make_graph([node], "merged", [*inputs.values(), switch], outputs, list(shared.values()))


def write_json(folder: Path, **files: object) -> None:
    for stem, contents in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(contents))


def write_encoder_decoder(folder: Path, hears: bool, decoders: Sequence[str] = DECODERS) -> Path:
    """Writes a model like Whisper or like T5, whose tokenizer gives the word `wN` the id N."""
    folder.mkdir()
    save(encoder(hears), folder / "encoder_model.onnx")
    for name, graph in zip(DECODERS, (decoder(hears, False), decoder(hears, True), merged_decoder(hears))):
        if name in decoders:
            save(graph, folder / name)
    words = {"type": "WordLevel", "vocab": {f"w{id}": id for id in range(VOCABULARY)}, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    generation = {"decoder_start_token_id": START, "eos_token_id": END, "max_new_tokens": 6, "suppress_tokens": [START]}
    write_json(folder, config={"pad_token_id": 0}, generation_config=generation, tokenizer=tokenizer)
    if hears:
        extractor = {"feature_extractor_type": "WhisperFeatureExtractor", "sampling_rate": RATE}
        write_json(folder, preprocessor_config={**extractor, "feature_size": 16, "chunk_length": 1})
    return folder


def write_ctc_model(folder: Path) -> Path:
    """Writes a model like wav2vec2, with a frame for every 400 samples."""
    folder.mkdir()
    w = Writer()
    x = w.op("Unsqueeze", "input_values", w.constant(np.array([1])))
    x = w.op("Conv", x, w.constant(w.weight("conv", WIDTH, 1, 400, scale=0.05)), strides=[400])
    x = w.feed_forward(w.op("Transpose", w.op("Abs", x), perm=[0, 2, 1]), "block")
    w.op("Identity", w.linear(w.norm(x, "norm"), "head", width=len(LETTERS)), output="logits")
    inputs = [declared("input_values", TensorProto.FLOAT, "batch", "samples")]
    save(w.graph(inputs, [floats("logits", "frames", len(LETTERS))]), folder / "model.onnx")
    write_json(
        folder,
        config={"architectures": ["Wav2Vec2ForCTC"], "pad_token_id": LETTERS.index("<pad>")},
        preprocessor_config={"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": RATE},
        vocab={letter: id for id, letter in enumerate(LETTERS)},
    )
    return folder


def write_wav(path: Path, samples: np.ndarray, rate: int = RATE) -> np.ndarray:
    """Writes one channel of 16 bits, and returns the samples as the file holds them."""
    levels = np.round(samples * 32767).astype("<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(levels.tobytes())
    return levels / 32768


def write_melodies(folder: Path, count: int) -> list[str]:
    """Writes recordings with a tone for each of three or four letters, and returns those letters."""
    folder.mkdir()
    random = np.random.default_rng(0)
    texts = []
    for number in range(count):
        letters = np.cumsum(random.integers(1, 3, 3 + number % 2)) % 3
        tones = np.concatenate([np.sin(np.arange(1600) * 0.2 * (letter + 1)) for letter in letters])
        write_wav(folder / f"{number:02}.wav", 0.4 * tones + random.normal(0, 0.02, len(tones)))
        texts.append("".join(LETTERS[letter] for letter in letters))
    return texts


def write_metadata(folder: Path, texts: Sequence[str]) -> None:
    rows = [f"{number:02}.wav,{text}\n" for number, text in enumerate(texts)]
    (folder / "metadata.csv").write_text("".join(["file_name,transcription\n", *rows]))


def run(path: Path, **feeds: np.ndarray) -> list[np.ndarray]:
    """Runs a file in onnxruntime with its default settings, on those feeds that it takes."""
    session = onnxruntime.InferenceSession(path)
    return list(session.run(None, {info.name: feeds[info.name] for info in session.get_inputs()}))
