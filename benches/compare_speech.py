"""Scores quantized Whisper, T5 and wav2vec2 folders in Optimum's onnxruntime classes, beside quantize_dynamic's.

    python -m benches.compare_speech data FOLDER SST2_FOLDER    writes recordings and texts to FOLDER/{train,test}*
    python -m benches.compare_speech dynamic FLOAT OUT          quantizes each file of an export with onnxruntime
    python -m benches.compare_speech score FOLDER FLOAT MODEL ...

It needs espeak-ng, and an environment with `optimum-onnx[onnxruntime]`, jiwer and scipy. The KL divergence is along the
float model's own output. A run generates 20 tokens from the cache, on one thread.
"""

import csv
import importlib
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import transformers
from onnxruntime import quantization

VOICES = ["en-us", "en-gb", "en-us+f3"]
# The file of sentences, and how many are spoken and written.
SPLITS = {"train": ("train.tsv", 32, 256), "test": ("dev.tsv", 24, 24)}
TIMED_TOKENS = 20


def write_data(folder: Path, sst2: Path) -> None:
    for split, (name, spoken, written) in SPLITS.items():
        sentences = [line.rsplit("\t", 1)[0] for line in (sst2 / name).read_text().splitlines()]
        texts = [f"translate English to German: {sentence}\n" for sentence in sentences[:written]]
        (folder / split).mkdir(parents=True, exist_ok=True)
        (folder / f"{split}.txt").write_text("".join(texts))
        rows = [(f"{number:02}.wav", sentence) for number, sentence in enumerate(sentences[:spoken])]
        for number, (file, sentence) in enumerate(rows):
            speak = ["espeak-ng", "-v", VOICES[number % len(VOICES)], "-s", "145", "-w", str(folder / split / file)]
            subprocess.run(speak, input=sentence, text=True, check=True)
        # Only the test set has transcripts.
        if split == "test":
            with (folder / split / "metadata.csv").open("w", newline="") as table:
                csv.writer(table).writerows([("file_name", "transcription"), *rows])


def quantize_dynamically(source: Path, out: Path) -> None:
    shutil.copytree(source, out, dirs_exist_ok=True)
    for path in source.glob("*.onnx"):
        options = {"per_channel": True, "reduce_range": True, "extra_options": {"EnableSubgraph": True}}
        quantization.quantize_dynamic(path, out / path.name, op_types_to_quantize=["MatMul", "Gather"], **options)


def load(folder: Path) -> Any:
    optimum = importlib.import_module("optimum.onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if (folder / "model.onnx").exists():
        return optimum.ORTModelForCTC.from_pretrained(folder, session_options=options)
    hears = (folder / "preprocessor_config.json").exists()
    kind = optimum.ORTModelForSpeechSeq2Seq if hears else optimum.ORTModelForSeq2SeqLM
    return kind.from_pretrained(folder, session_options=options)


def read_samples(data: Path, source: Path, tokenizer: Any) -> tuple[list[Any], list[str]]:
    """Returns the inputs for each test sample, and the transcripts if those are recordings."""
    if not (source / "preprocessor_config.json").exists():
        return [tokenizer(line, return_tensors="pt") for line in (data / "test.txt").read_text().splitlines()], []
    wavfile, signal = (importlib.import_module(f"scipy.{name}") for name in ("io.wavfile", "signal"))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(source)
    rows = list(csv.DictReader((data / "test/metadata.csv").read_text().splitlines()))
    recordings = [wavfile.read(data / "test" / row["file_name"]) for row in rows]
    waves = [signal.resample_poly(wave / 32768, 16000, rate) for rate, wave in recordings]
    samples = [extractor(wave, sampling_rate=16000, return_tensors="pt") for wave in waves]
    return samples, [row["transcription"] for row in rows]


def word_error_rate(references: list[str], texts: list[str]) -> float:
    def plain(text: str) -> str:
        return " ".join(
            re.findall(r"[^\W_]+(?:'[^\W_]+)*", re.sub(r" (?=n't|'(?:s|re|ve|ll|d|m)\b)", "", text.lower()))
        )

    return float(importlib.import_module("jiwer").wer(list(map(plain, references)), list(map(plain, texts))))


def run(model: Any, sample: Any, float_ids: Any) -> tuple[Any, Any, float]:
    """Returns a model's tokens, its log-probabilities along the float model's, and the seconds of one run."""
    start = time.thread_time()
    if "input_values" in sample:
        logits = model(**sample).logits[0]
        return logits.argmax(1), logits.log_softmax(1), time.thread_time() - start
    settings: dict[str, Any] = {"language": "en"} if "input_features" in sample else {}
    model.generate(**sample, **settings, min_new_tokens=TIMED_TOKENS, max_new_tokens=TIMED_TOKENS)
    seconds = time.thread_time() - start
    ids = model.generate(**sample, **settings, max_new_tokens=96, return_dict_in_generate=True).sequences[0]
    read = (ids if float_ids is None else float_ids)[None, :-1]
    logits = model(**sample, decoder_input_ids=read).logits[0]
    # Whisper's language, task and timestamp mode are given.
    return ids, logits[3 * len(settings) :].log_softmax(1), seconds


def score(data: Path, source: Path, folders: list[Path]) -> None:
    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    samples, transcripts = read_samples(data, source, tokenizer)
    float_ids: list[Any] = [None] * len(samples)
    baseline = None
    for folder in [source, *folders]:
        model = load(folder)
        ids, chances, seconds = zip(*(run(model, sample, own) for sample, own in zip(samples, float_ids)))
        # A CTC tokenizer needs its blanks to tell doubled letters.
        texts = [tokenizer.decode(own, skip_special_tokens="input_values" not in samples[0]) for own in ids]
        if baseline is None:
            float_ids = list(ids)
            baseline = torch.cat(chances), texts, sum(seconds)
        exact, float_texts, float_seconds = baseline
        figures = {
            "kl": float((exact.exp() * (exact - torch.cat(chances))).sum(1).mean()),
            "wer against float": word_error_rate(float_texts, texts),
            "wer": word_error_rate(transcripts, texts) if transcripts else float("nan"),
            "speed": float_seconds / sum(seconds),
            "MB": sum(path.stat().st_size for path in folder.glob("*.onnx*")) / 1e6,
        }
        print(folder, json.dumps({name: round(value, 4) for name, value in figures.items()}), flush=True)


if __name__ == "__main__":
    action, *words = sys.argv[1:]
    paths = [Path(word) for word in words]
    if action == "data":
        write_data(*paths)
    elif action == "dynamic":
        quantize_dynamically(*paths)
    else:
        score(paths[0], paths[1], paths[2:])
