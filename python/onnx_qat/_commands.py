"""The commands `qat` and `qat-gen`."""

import signal
import sys
from collections.abc import Callable

from onnx_qat import _native
from onnx_qat._engine import suggest_installed_onnxruntime


def qat() -> int:
    """Runs `qat`, and returns its exit code."""
    return _run(_native.main)


def qat_gen() -> int:
    """Runs `qat-gen`, and returns its exit code."""
    return _run(_native.generate_main)


def _run(main: Callable[[list[str]], int]) -> int:
    # Python's handler would only note a Ctrl-C, for after the command.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    suggest_installed_onnxruntime()
    return main(sys.argv)
