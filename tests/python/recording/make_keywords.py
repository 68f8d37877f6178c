"""Writes the types of the Python package's keywords, from the flags of the installed package's commands.

python -m tests.python.recording.make_keywords
"""

from onnx_qat import _native
from tests.python.support.paths import REPOSITORY

PATH = REPOSITORY / "python/onnx_qat/_keywords.py"
# The functions declare these themselves, as they take more than the flags do.
DECLARED = {"data", "eval_data", "float_model", "metric", "out"}
HEAD = '''"""The keywords of each job. `tests/python/recording/make_keywords.py` writes this file."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from onnx_qat._options import Assignments, PathLike, Setting
'''


def source() -> str:
    """Returns the file's text."""
    lines = [HEAD]
    for command in ("quantize", "finetune", "eval", "inspect"):
        lines.append(f"\nclass {command.title()}Keywords(TypedDict, total=False):")
        options = _native.describe_options(command)
        lines.extend(f"    {keyword}: {kind}" for keyword, kind, _ in options if keyword not in DECLARED)
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PATH.write_text(source())
