"""Checks a weight-only decoder in onnxruntime.

    python -m benches.check_language_model EXPORT TEST_TXT MODEL

EXPORT is a folder from `optimum-cli export onnx --task text-generation-with-past`. MODEL comes from
`qat quantize` or `qat finetune`. Holds when its perplexity is within a tenth of the float model's, the matrix products
become MatMulNBits, and decoding with the cache gives what reading the whole text does. It needs `tokenizers` below 1.0.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tests.python.support.peer import optimized_operators, session

# The keys and values of each layer.
Cache = list[NDArray[np.float32]]


def step(engine: Any, ids: list[int], cache: Cache) -> tuple[NDArray[np.float32], Cache]:
    """Returns the logits at these tokens, which follow those in the cache, and the new cache."""
    inputs = engine.get_inputs()
    past = cache[0].shape[2] if cache else 0
    slots = [info for info in inputs if info.name.startswith("past_key_values")]
    empty = [np.zeros((1, info.shape[1], 0, info.shape[3]), np.float32) for info in slots]
    feeds: dict[str, Any] = {info.name: tensor for info, tensor in zip(slots, cache or empty)}
    feeds |= {
        "input_ids": np.array([ids]),
        "attention_mask": np.ones((1, past + len(ids)), np.int64),
        "position_ids": past + np.arange(len(ids))[None],
        "use_cache_branch": np.array([past > 0]),
    }
    logits, *present = engine.run(None, {info.name: feeds[info.name] for info in inputs})
    return logits[0], present


def perplexity(model: Path, texts: list[list[int]]) -> float:
    engine = session(model, optimized=True)
    surprises = []
    for ids in texts:
        logits = step(engine, ids, [])[0][:-1]
        logits -= logits.max(1, keepdims=True)
        surprises.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[1:]])
    return float(np.exp(np.concatenate(surprises).mean()))


def decoded(engine: Any, prompt: list[int], uses_cache: bool) -> list[int]:
    """Continues a prompt greedily for 16 tokens."""
    ids = list(prompt)
    logits, cache = step(engine, ids, [])
    for _ in range(16):
        ids.append(int(logits[-1].argmax()))
        logits, cache = step(engine, ids[-1:], cache) if uses_cache else step(engine, ids, [])
    return ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("export", "test", "model"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(args.export / "tokenizer.json"))
    texts = [tokenizer.encode(line).ids for line in args.test.read_text().splitlines() if line.strip()]
    exact, quantized = (perplexity(model, texts) for model in (args.export / "model.onnx", args.model))
    print(f"perplexity {exact:.1f} in float, and {quantized:.1f} quantized")
    operators = optimized_operators(args.model)
    print(f"{operators['MatMulNBits']} MatMulNBits, and {operators['DequantizeLinear']} DequantizeLinear left")
    engine = session(args.model, optimized=True)
    prompt = texts[0][:4]
    cached = decoded(engine, prompt, uses_cache=True)
    whole = decoded(engine, prompt, uses_cache=False)
    print(f"with its cache, it writes {tokenizer.decode(cached)!r}")
    sys.exit(0 if quantized <= 1.1 * exact and operators["MatMulNBits"] and cached == whole else 1)


if __name__ == "__main__":
    main()
