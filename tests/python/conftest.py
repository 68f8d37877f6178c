"""The options and fixtures that all tests share. It imports no peer, as their environments differ."""

import importlib.util
import os
from pathlib import Path

import pytest

from tests.python.support.commands import Binaries
from tests.python.support.paths import REPOSITORY

COMMAND_TIMEOUT = 600


def pytest_addoption(parser):
    target = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target"))
    group = parser.getgroup("qat")
    group.addoption("--binaries", type=Path, default=target / "debug", help="the folder with qat and qat-gen")
    group.addoption("--mnist", type=Path, help="a folder with the four gzipped IDX files of the full MNIST")
    group.addoption("--workloads", type=Path, help="a folder from benches.make_benchmarks")
    group.addoption(
        "--pretrained", type=Path, default=target / "pretrained", help="where downloaded models are kept, quantized"
    )


@pytest.fixture(scope="session")
def binaries(pytestconfig):
    """The build under test."""
    folder = pytestconfig.getoption("binaries").resolve()
    if not (folder / "qat").exists():
        pytest.exit(f"{folder} holds no qat; run `cargo build`, or name a folder with --binaries=FOLDER", returncode=1)
    return Binaries(folder, COMMAND_TIMEOUT)


@pytest.fixture
def engine_library(monkeypatch):
    """Names the library of the Python package onnxruntime, so that the commands check and score in it."""
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    monkeypatch.setenv("ORT_DYLIB_PATH", str(next((package / "capi").glob("libonnxruntime.*"))))
