"""What a job returns."""

import html
from typing import Any


class Result(dict[str, Any]):
    """The result of a job, with the keys of the command's `--json`.

    It prints as the command's summary. A notebook shows the HTML report, if the job wrote one.
    """

    def __init__(self, values: dict[str, Any], summary: str, report: str | None = None) -> None:
        super().__init__(values)
        self._summary = summary
        self._report = report

    def __repr__(self) -> str:
        return self._summary

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(self._summary)

    def _repr_html_(self) -> str:
        if self._report is None:
            return f"<pre>{html.escape(self._summary)}</pre>"
        # In a frame, the report's styles leave the notebook's alone.
        return f'<iframe sandbox srcdoc="{html.escape(self._report)}" style="width:100%;height:40em;border:0"></iframe>'
