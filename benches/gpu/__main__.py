"""Checks or times built binaries on a GPU: python -m benches.gpu BIN_FOLDER PART RESULTS

QAT_DEVICE names the device, which is cuda by default. A part ends within eight minutes, and writes PART.txt and
PART.jsonl to the folder RESULTS as it goes. A check that fails or does not finish is exit 1. A speed below its target
is only reported.
"""

import argparse
import importlib.metadata
import os
import sys
from pathlib import Path

from benches.gpu import checks, speed
from benches.gpu.part import Part
from tests.python.support.commands import Binaries

PARTS = {
    "selftest": checks.selftest,
    "corpus": checks.corpus,
    "sanitize": checks.sanitize,
    "speed": speed.compare,
    "ranks": checks.ranks,
}
PEERS = ["torch", "onnx", "onnxruntime"]


def describe_machine(part: Part) -> bool:
    """Records the device and the peers' versions, and returns whether the device opens."""
    listed = part.run_json(part.qat, "devices", "--json")
    wanted = "cuda:0" if part.device == "cuda" else part.device
    device = next((device for device in listed or [] if device["id"] == wanted), {"description": "there is none"})
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    versions = {name: version for name, version in installed.items() if name.removesuffix("-gpu") in PEERS}
    part.record(f"{wanted}: {device['description']}; {part.cores} cores; {versions}", device=device, versions=versions)
    return bool(device.get("available"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Binaries.at)
    parser.add_argument("part", choices=list(PARTS))
    parser.add_argument("results", type=Path)
    args = parser.parse_args()
    part = Part(args.binaries, os.environ.setdefault("QAT_DEVICE", "cuda"), args.results / args.part)
    passed = describe_machine(part) and PARTS[args.part](part)
    part.record(f"{args.part} {'passed' if passed else 'FAILED'} in {part.seconds():.0f} s", passed=passed)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
