"""Quantizes workloads to 8 bits with other tools, for compare_deployed.py.

    python -m benches.quantize_with_peers FOLDER/NAME ... [--peers onnxruntime nncf aimet] [--adaround-steps N]

The workloads come from make_deployed.py. Each tool calibrates on the same 64 training samples, and leaves its files in
the workload's folder. `nncf` and `aimet` need requirements-peers.txt.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic

from tests.python.support.arrays import Arrays, batches, first, relative_error
from tests.python.support.peer import count_operators, outputs_of, quantize_static

CALIBRATION_SAMPLES = 64
# The files that the peers may leave, and their titles in a table.
PEER_FILES = {
    "static.onnx": "onnxruntime, static",
    "static_reduced.onnx": "onnxruntime, static, 7-bit weights",
    "dynamic.onnx": "onnxruntime, dynamic",
    "dynamic_reduced.onnx": "onnxruntime, dynamic, 7-bit weights",
    "nncf.onnx": "NNCF",
    "aimet.onnx": "AIMET-ONNX",
}


@dataclass(frozen=True)
class Job:
    """A workload to quantize, and the samples to calibrate on."""

    folder: Path
    samples: Arrays
    is_transformer: bool
    adaround_steps: int

    @classmethod
    def at(cls, folder: Path, adaround_steps: int) -> "Job":
        """Reads a workload, and spreads the samples evenly over its training data."""
        train = dict(np.load(folder / "train.npz"))
        chosen = np.linspace(0, len(first(train)) - 1, CALIBRATION_SAMPLES, dtype=int)
        operators = count_operators(onnx.load(folder / "float.onnx").graph)
        samples = {name: array[chosen] for name, array in train.items()}
        return cls(folder, samples, operators["MatMul"] > operators["Conv"], adaround_steps)

    def float_model(self) -> onnx.ModelProto:
        """Loads the model anew, as the tools change it in place."""
        return onnx.load(self.folder / "float.onnx")

    def batches(self, batch_size: int) -> list[Arrays]:
        return list(batches(self.samples, batch_size))


def with_onnxruntime(job: Job) -> None:
    """Writes what onnxruntime's manual advises: dynamic ranges for a transformer, and static ones otherwise."""
    # For CPUs without VNNI, the manual advises weights of 7 bits.
    for suffix, reduce_range in (("", False), ("_reduced", True)):
        options = {"per_channel": True, "reduce_range": reduce_range}
        if job.is_transformer:
            out = job.folder / f"dynamic{suffix}.onnx"
            quantize_dynamic(job.folder / "float.onnx", out, op_types_to_quantize=["MatMul", "Gather"], **options)
        else:
            model = quantize_static(job.float_model(), job.samples, activation_type=QuantType.QUInt8, **options)
            onnx.save(model, job.folder / f"static{suffix}.onnx")


def with_nncf(job: Job) -> None:
    """Writes NNCF's default, with its preset for a transformer."""
    import nncf

    kind = nncf.ModelType.TRANSFORMER if job.is_transformer else None
    dataset = nncf.Dataset(job.batches(1))
    model = nncf.quantize(job.float_model(), dataset, model_type=kind, subset_size=CALIBRATION_SAMPLES)
    onnx.save(model, job.folder / "nncf.onnx")


def layer_operands(graph: onnx.GraphProto) -> Iterator[str]:
    """Yields the lookup tables, and the input and the weight of each layer that has a weight."""
    stored = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in stored:
            yield from node.input[:2]
        elif node.op_type == "Gather" and node.input[0] in stored:
            yield node.input[0]


def with_aimet(job: Job) -> None:
    """Writes AIMET's QDQ model, with weights per channel from sequential MSE, and from AdaRound if it has steps.

    Cross-layer equalization is left out, as it gains nothing on ResNet-18 beside weights per channel.
    """
    import aimet_onnx as aimet
    import torch
    from aimet_onnx.common.defs import QuantScheme

    torch.manual_seed(0)
    exact = first(outputs_of(job.float_model(), job.samples, optimized=True))
    simulation = aimet.QuantizationSimModel(job.float_model(), dummy_input=job.batches(1)[0])
    quantizers: dict[str, Any] = simulation.qc_quantize_op_dict
    if job.is_transformer:
        # By default AIMET quantizes every tensor, with the attention mask's -3e38, and nothing is left of the output.
        operands = set(layer_operands(job.float_model().graph))
        for name, quantizer in quantizers.items():
            quantizer.enabled = name in operands

    def calibrated(scheme: Any) -> onnx.ModelProto:
        for name in simulation.activation_names:
            quantizers[name].set_quant_scheme(scheme)
        simulation.compute_encodings(job.batches(1))
        return simulation.to_onnx_qdq(prequantize_constants=True, export_int32_bias=True)

    def error_of(model: onnx.ModelProto) -> float:
        return relative_error(first(outputs_of(model, job.samples, optimized=True)), exact)

    aimet.apply_seq_mse(simulation, job.batches(16))
    # Clipping the activations helps some models and harms others.
    scheme = min((QuantScheme.min_max, QuantScheme.post_training_tf_enhanced), key=lambda s: error_of(calibrated(s)))
    print(f"{job.folder.name}: AIMET's activations take {scheme.name}", flush=True)
    model = calibrated(scheme)
    if job.adaround_steps:
        aimet.apply_adaround(simulation, job.batches(4), job.adaround_steps)
        model = calibrated(scheme)
    onnx.save(model, job.folder / "aimet.onnx")


PEERS = {"onnxruntime": with_onnxruntime, "nncf": with_nncf, "aimet": with_aimet}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--adaround-steps", type=int, default=0, help="for each layer; AIMET advises 10000")
    args = parser.parse_args()
    for folder in args.workloads:
        job = Job.at(folder, args.adaround_steps)
        for peer in args.peers:
            start = time.process_time()
            PEERS[peer](job)
            print(f"{folder.name}: {peer} took {time.process_time() - start:.0f} s of CPU time", flush=True)


if __name__ == "__main__":
    main()
