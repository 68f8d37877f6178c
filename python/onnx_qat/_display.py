"""Shows how a job goes: notes in the log, and a bar in a terminal or a notebook."""

import logging
import shutil
import sys
import time
from collections.abc import Callable

LOGGER = logging.getLogger("onnx_qat")
BAR_WIDTH = 20
SECONDS_BETWEEN_COUNTS = 0.1
SECONDS_BETWEEN_LINES = 5.0


class Display:
    """What the native module tells of one job. Every text goes through `reword` first."""

    def __init__(self, progress: bool | None, reword: Callable[[str], str]) -> None:
        self.has_bar = sys.stderr is not None and (_is_watched() if progress is None else progress)
        self._reword = reword
        self._drawn_width = 0
        self._last_count = time.monotonic()

    def message(self, text: str) -> None:
        """Logs a line on how the job goes."""
        self._log(logging.INFO, text)

    def notice(self, text: str) -> None:
        """Logs a decision or a doubt that the user should know of."""
        self._log(logging.WARNING, text)

    def count(self, done: int, total: int | None, stage: str) -> None:
        """Shows how far a stage has come, unless that was shown a moment ago."""
        if time.monotonic() - self._last_count < (SECONDS_BETWEEN_COUNTS if self.has_bar else SECONDS_BETWEEN_LINES):
            return
        self._last_count = time.monotonic()
        if not self.has_bar:
            self.message(f"{stage}: {done}")
        elif total is None:
            self._draw(f"{done}  {stage}")
        else:
            self.show_bar(min(done, total), total, stage)

    def show_bar(self, position: int, length: int, status: str) -> None:
        """Draws the bar over the last one."""
        filled = "#" * (BAR_WIDTH * position // max(length, 1))
        self._draw(f"[{filled:-<{BAR_WIDTH}}] {position}/{length}  {status}")

    def clear_bar(self) -> None:
        """Removes the bar."""
        if self._drawn_width:
            print(f"\r{' ' * self._drawn_width}\r", end="", file=sys.stderr, flush=True)
            self._drawn_width = 0

    def _draw(self, line: str) -> None:
        # A line that wraps cannot be overwritten.
        line = line[: shutil.get_terminal_size(fallback=(120, 24)).columns - 1]
        print(f"\r{line:<{self._drawn_width}}", end="", file=sys.stderr, flush=True)
        self._drawn_width = len(line)

    def _log(self, level: int, text: str) -> None:
        if LOGGER.isEnabledFor(level):
            self.clear_bar()
            LOGGER.log(level, "%s", self._reword(text))


def _is_watched() -> bool:
    """Whether stderr is a terminal or a notebook's cell."""
    streams = type(sys.stderr).__mro__
    return any(stream.__module__.startswith("ipykernel") for stream in streams) or sys.stderr.isatty()
