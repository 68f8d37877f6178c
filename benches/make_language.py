"""Writes language models as onnxruntime-genai's builder does, and other tools' 4-bit copies of one.

    python -m benches.make_language FOLDER [--models NAME ...] [--llama-quantize PROGRAM]

| NAME | Writes FOLDER/NAME/ with |
|---|---|
| smollm | SmolLM2-135M-Instruct in `float`, and in `builder-*` by each of the builder's methods |
| qwen | A small Qwen2 with random weights in `float` |
| qwen-1.5b | The same at the sizes of Qwen2.5-1.5B. It needs 16 GB of memory |

With llama.cpp's `llama-quantize`, smollm also gets `Q4_K_M.gguf`, and a float model with those weights in `Q4_K_M`.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from tests.python.support.commands import run

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILDER_METHODS = ("default", "rtn", "k_quant", "k_quant_mixed")
QWEN_SIZES = {
    "qwen": {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "num_attention_heads": 4},
    "qwen-1.5b": {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12},
}
# llama.cpp's name for each of the builder's matrices in a block. The builder packs the first three into one.
GGUF_NAMES = {
    "attn.qkv_proj": ("attn_q", "attn_k", "attn_v"),
    "attn.o_proj": ("attn_output",),
    "mlp.gate_proj": ("ffn_gate",),
    "mlp.up_proj": ("ffn_up",),
    "mlp.down_proj": ("ffn_down",),
}


def build(source: list[object], out: Path, precision: str, *options: str) -> None:
    """Runs the builder for the CPU."""
    with tempfile.TemporaryDirectory() as cache:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", *source, "-o", out, "-p", precision]
        run(*builder, "-e", "cpu", "-c", cache, "--extra_options", "hf_token=false", *options)


def make_smollm(folder: Path) -> None:
    build(["-m", SMOLLM], folder / "float", "fp32")
    for method in BUILDER_METHODS:
        build(["-m", SMOLLM], folder / f"builder-{method}", "int4", f"algo_config={method}")


def make_qwen(folder: Path, sizes: dict[str, int]) -> None:
    """Builds a Qwen2 with a tied table and SmolLM2's tokenizer, which uses a third of that table."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

    torch.manual_seed(0)
    tokens = {"vocab_size": 151936, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 2048}
    config = Qwen2Config(**sizes, **tokens, num_key_value_heads=2, tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        # Gains of 1 and biases of 0 would hide a mistake in rotating them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as source:
        model.save_pretrained(source)
        del model
        AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(source)
        build(["-i", source], folder / "float", "fp32")


def gguf_names(model: onnx.ModelProto) -> dict[str, list[str]]:
    """Returns llama.cpp's names for the parts of each of the builder's matrices."""
    names = {"lm_head.MatMul.weight": ["token_embd.weight"]}
    for block in range(sum(node.op_type == "GroupQueryAttention" for node in model.graph.node)):
        for layer, parts in GGUF_NAMES.items():
            names[f"model.layers.{block}.{layer}.MatMul.weight"] = [f"blk.{block}.{part}.weight" for part in parts]
    return names


def write_gguf(path: Path, matrices: dict[str, Any], names: dict[str, list[str]]) -> None:
    """Writes SmolLM2's matrices, with as much of its description as `llama-quantize` reads."""
    import gguf
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(SMOLLM)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    ends = [config.hidden_size, config.hidden_size + config.num_key_value_heads * config.head_dim]
    for name, parts in names.items():
        rows = matrices[name].T
        for part, values in zip(parts, np.split(rows, ends) if len(parts) > 1 else [rows]):
            writer.add_tensor(part, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make_q4_k_m(folder: Path, program: Path) -> None:
    """Quantizes with llama.cpp, and puts the values that its levels stand for into a copy of the float model."""
    import gguf

    model = onnx.load(folder / "float/model.onnx")
    names = gguf_names(model)
    stored = [tensor for tensor in model.graph.initializer if tensor.name in names]
    with tempfile.TemporaryDirectory(dir=folder) as work:
        write_gguf(Path(work, "float.gguf"), {tensor.name: numpy_helper.to_array(tensor) for tensor in stored}, names)
        run(program, Path(work, "float.gguf"), folder / "Q4_K_M.gguf", "Q4_K_M")
    tensors = gguf.GGUFReader(folder / "Q4_K_M.gguf").tensors
    values = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors}
    for tensor in stored:
        rows = np.concatenate([values[part] for part in names[tensor.name]])
        tensor.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(rows.T), tensor.name))
    shutil.copytree(
        folder / "float", folder / "Q4_K_M", ignore=shutil.ignore_patterns("model.onnx*"), dirs_exist_ok=True
    )
    onnx.save(model, folder / "Q4_K_M/model.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="*", choices=["smollm", *QWEN_SIZES], default=["smollm", "qwen"])
    parser.add_argument("--llama-quantize", type=Path)
    args = parser.parse_args()
    for name in args.models:
        if name == "smollm":
            make_smollm(args.folder / name)
        else:
            make_qwen(args.folder / name, QWEN_SIZES[name])
    if args.llama_quantize:
        make_q4_k_m(args.folder / "smollm", args.llama_quantize)


if __name__ == "__main__":
    main()
