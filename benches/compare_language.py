"""Scores qat's folders of a language model beside other tools', in onnxruntime and onnxruntime-genai.

    python -m benches.compare_language BIN_FOLDER FOLDER/NAME TRAIN_TXT TEST_TXT [TEST_TXT ...] [--cases CASE ...]

The workload comes from make_language.py. Each case leaves a folder `qat-CASE` in it, and its CPU seconds and peak
memory in `qat-CASE.json`. Then every folder there is scored, also those of earlier runs.

A score is the mean KL divergence of the next token from the float model's, on 16 evenly spread windows of 256 tokens of
each test text, with onnxruntime's default settings. The speed is that of generating with onnxruntime-genai, as a
multiple of the float model's. The folders take turns and each keeps its best round, because a shared machine drifts.
"""

import argparse
import json
import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np

from tests.python.support.commands import Binaries

WINDOWS = 16
WINDOW_LENGTH = 256
GENERATED_TOKENS = 48
ROUNDS = 7

TRAINING = "--loss distill --steps 60 --batch-size 8 --max-length 128 --data {text}"
CASES = {
    "int4": "quantize float --weights int4 --block-size 32 --data {text}",
    "int4-no-data": "quantize float --weights int4 --block-size 32",
    "int8": "quantize float --data {text}",
    "int2": "quantize float --weights int2 --block-size 32 --data {text}",
    # With its scales, a matrix in blocks of 32 takes one bit more for each weight.
    "3-bits": "quantize float --max-size 13% --data {text}",
    "finetune": f"finetune float --weights int4 --block-size 32 {TRAINING}",
    "finetune-builder": f"finetune builder-default --float-model float {TRAINING}",
}


def run_case(binaries: Binaries, folder: Path, case: str, text: Path) -> None:
    """Runs a case, and records what it took."""
    out = folder / f"qat-{case}"
    shutil.rmtree(out, ignore_errors=True)
    words = [word.format(text=text.resolve()) for word in CASES[case].split()]
    child = subprocess.Popen([binaries.folder / "qat", *words, "--out", out.name], cwd=folder)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, case
    cost = {"seconds": usage.ru_utime + usage.ru_stime, "gigabytes": usage.ru_maxrss * 1024 / 1e9}
    out.with_suffix(".json").write_text(json.dumps(cost))


def log_chances(engine: Any, ids: Any, cache_shape: list[int]) -> Any:
    """Returns the logarithms of the next token's probabilities, at each place of one text but the last."""
    known = {
        "input_ids": ids[None],
        "attention_mask": np.ones_like(ids[None]),
        "position_ids": np.arange(len(ids))[None],
    }
    feeds = {info.name: known.get(info.name, np.zeros(cache_shape, np.float32)) for info in engine.get_inputs()}
    logits = engine.run(["logits"], feeds)[0][0, :-1]
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def divergences(folder: Path, models: list[Path], text: Path) -> dict[Path, tuple[float, float]]:
    """Returns each model's KL divergence on a text, and its share of equal next tokens."""
    import onnxruntime
    from transformers import AutoTokenizer

    decoder = json.loads((folder / "float/genai_config.json").read_text())["model"]["decoder"]
    cache_shape = [1, decoder["num_key_value_heads"], 0, decoder["head_size"]]
    ids = np.array(AutoTokenizer.from_pretrained(folder / "float").backend_tokenizer.encode(text.read_text()).ids)
    starts = np.linspace(0, len(ids) - WINDOW_LENGTH, WINDOWS, dtype=int)
    windows = [ids[start : start + WINDOW_LENGTH] for start in starts]
    engine = onnxruntime.InferenceSession(folder / "float/model.onnx")
    expected = [log_chances(engine, window, cache_shape) for window in windows]
    scores = {}
    for model in models:
        engine = onnxruntime.InferenceSession(model / "model.onnx")
        rows = []
        for window, exact in zip(windows, expected):
            ours = log_chances(engine, window, cache_shape)
            rows.append([(np.exp(exact) * (exact - ours)).sum(1).mean(), np.mean(exact.argmax(1) == ours.argmax(1))])
        divergence, agreement = np.mean(rows, 0)
        scores[model] = (divergence, agreement)
    return scores


def token_seconds(models: list[Path]) -> dict[Path, float]:
    """Returns the seconds that each model takes to generate one token."""
    import onnxruntime_genai as genai

    loaded = {model: genai.Model(str(model)) for model in models}
    best = dict.fromkeys(models, np.inf)
    for _ in range(ROUNDS):
        for model, engine in loaded.items():
            prompt = genai.Tokenizer(engine).encode("The history of the city begins")
            length = len(prompt) + GENERATED_TOKENS + 1
            parameters = genai.GeneratorParams(engine)
            parameters.set_search_options(min_length=length, max_length=length)
            generator = genai.Generator(engine, parameters)
            generator.append_tokens(prompt)
            start = time.perf_counter()
            for _ in range(GENERATED_TOKENS):
                generator.generate_next_token()
            best[model] = min(best[model], (time.perf_counter() - start) / GENERATED_TOKENS)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Binaries.at)
    parser.add_argument("folder", type=Path)
    parser.add_argument("train", type=Path)
    parser.add_argument("tests", type=Path, nargs="+")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=["int4"])
    args = parser.parse_args()
    # These come first, because a child's peak memory starts at this process's.
    for case in args.cases:
        run_case(args.binaries, args.folder, case, args.train)

    source = args.folder / "float"
    models = sorted(path.parent for path in args.folder.glob("*/model.onnx") if path.parent != source)
    scores = [divergences(args.folder, models, text) for text in args.tests]
    # A GGUF file is scored through a float model, whose speed and size say nothing.
    packed = [model for model in models if not model.with_suffix(".gguf").exists()]
    seconds = token_seconds([source, *packed])
    for model in models:
        files = model.glob("model.onnx*") if model in packed else [model.with_suffix(".gguf")]
        figures = [f"KL {own[model][0]:.4f} ({100 * own[model][1]:.1f}% equal)" for own in scores]
        figures.append(f"{sum(path.stat().st_size for path in files) / 1e6:.1f} MB")
        if model in packed:
            figures.append(f"speed {seconds[source] / seconds[model]:.2f}")
        if model.with_suffix(".json").exists():
            cost = json.loads(model.with_suffix(".json").read_text())
            figures.append(f"made in {cost['seconds']:.0f} CPU seconds and {cost['gigabytes']:.2f} GB")
        print(f"{model.name}: {', '.join(figures)}")


if __name__ == "__main__":
    main()
