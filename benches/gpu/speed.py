"""The part of the kit that times a training step beside PyTorch's, on the workloads of make_benchmarks.py."""

import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benches.gpu.part import MAX_SECONDS, Part
from tests.python.support.arrays import repeated

# The copies of its batch with which each workload fills a large GPU, and its target against PyTorch's best QAT step.
GOALS = {"mlp": (1, 5), "resnet18": (8, 2), "mobilenet_v2": (8, 2), "bert": (8, 2), "vit": (8, 2), "pyramid": (8, 2)}
# The age of the part at which compiling ahead gives way to timing.
WARM_UP_SECONDS = 0.45 * MAX_SECONDS
# The sides to time, the most telling first. Ours are named by their precision, and PyTorch's by their mode.
OURS = ["default", "bf16"]
TURNS = [["default", "eager"], ["compile"], ["bf16", "float"]]
LOSS_TOLERANCE = 0.01


@dataclass
class Workload:
    """One workload, with the timings of its sides so far."""

    folder: Path
    # PyTorch's name for the GPU. Where it has none, one sample on the CPU only tries the kit.
    torch_device: str
    timings: dict[str, dict[str, float]] = field(default_factory=dict)

    def write(self, part: Part) -> bool:
        """Writes the models, the batch and the artifacts, unless an earlier run has. Returns whether they are there."""
        if self.folder.exists():
            return True
        unfinished = self.folder.parent / "unfinished" / self.folder.name
        shutil.rmtree(unfinished, ignore_errors=True)
        commands = [
            [sys.executable, "-m", "benches.make_benchmarks", unfinished.parent, unfinished.name],
            [part.binaries.folder / "qat-gen", unfinished / "model.onnx", "--out", unfinished / "artifacts"],
        ]
        for command in commands:
            if (outcome := part.run(*command)).status != 0:
                part.record(f"cannot make {self.folder.name}: {outcome.problem()}")
                return False
        batch = dict(np.load(unfinished / "batch.npz"))
        if self.torch_device == "cpu":
            batch = {name: array[:1] for name, array in batch.items()}
        else:
            batch = repeated(batch, GOALS[self.folder.name][0])
        np.savez(unfinished / "batch.npz", **batch)
        unfinished.rename(self.folder)
        return True

    def command(self, part: Part, side: str) -> list[object]:
        """Returns the command that times one side. On a GPU, PyTorch is at its fastest in bfloat16."""
        if side in OURS:
            precision = [] if side == "default" else ["--precision", side]
            data = ["--data", self.folder / "batch.npz"]
            return [part.qat, "bench", self.folder / "artifacts", *data, "--json", *precision]
        options = ["--device", self.torch_device, "--seconds", 1, *([] if self.torch_device == "cpu" else ["--bf16"])]
        return [sys.executable, "-m", "benches.time_torch", self.folder, side, *options]

    def time(self, part: Part, side: str) -> None:
        if timing := part.run_json(*self.command(part, side)):
            self.timings[side] = timing
            text = f"{self.folder.name}, {side}: {timing['step_ms']:.3f} ms {timing.get('notice', '')}"
            part.record(text, workload=self.folder.name, side=side, **timing)

    def conclude(self, part: Part) -> bool:
        """Records how the two compare, and returns whether both have run and agree on the first loss."""
        name = self.folder.name
        if not {"default", "eager"} <= self.timings.keys():
            part.record(f"{name}: it was not timed on both sides")
            return False

        def fastest(sides: list[str]) -> tuple[float, str]:
            return min((self.timings[side]["step_ms"], side) for side in sides if side in self.timings)

        our_ms, precision = fastest(OURS)
        peer_ms, mode = fastest(["eager", "compile"])
        caveat = "" if "compile" in self.timings else "; torch.compile was not timed"
        text = f"{name}: {peer_ms / our_ms:.2f}x PyTorch's QAT step ({precision} against {mode}{caveat})"
        part.record(f"{text}, and the target is {GOALS[name][1]}x", workload=name, speed_up=peer_ms / our_ms)
        ours = self.timings["default"]["first_loss"]
        theirs = self.timings["eager"]["first_loss"]
        agrees = abs(ours / theirs - 1) < LOSS_TOLERANCE
        if not agrees:
            part.record(f"{name}: the first loss is {ours}, and {theirs} in PyTorch")
        return agrees


def compare(part: Part) -> bool:
    """Times the workloads for as long as there is time. A second run finds them made and compiled."""
    import torch

    has_gpu = torch.cuda.is_available()
    torch_device = (part.device if part.device.startswith("cuda") else "cuda") if has_gpu else "cpu"
    home = part.binaries.folder / "workloads" / torch_device
    workloads = [Workload(home / name, torch_device) for name in GOALS]
    are_written = part.on_all_cores(lambda workload: workload.write(part), workloads)
    written = [workload for workload, is_written in zip(workloads, are_written, strict=True) if is_written]

    # Both sides keep what they compile on disk, so that can be done on all cores, while timing takes turns.
    if has_gpu:
        commands = [workload.command(part, side) for side in ["compile", *OURS] for workload in written]
        part.on_all_cores(lambda command: part.run(*command, until=WARM_UP_SECONDS), commands)
    for sides in TURNS:
        for workload in written:
            for side in sides:
                workload.time(part, side)
    return all([workload.conclude(part) for workload in workloads])
