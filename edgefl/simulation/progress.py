"""What `simulate` prints while it runs, and when it ends."""

import sys
from pathlib import Path
from typing import Any

from edgefl.console import one_line


class Progress:
    """One line for each round, on standard error."""

    def __init__(self, rounds: int, *, quiet: bool = False) -> None:
        self.notes: list[str] = []
        self._rounds, self._quiet = rounds, quiet
        self._shown = 0
        self._scored: set[int] = set()

    def say(self, text: str) -> None:
        if not self._quiet:
            print(one_line(text), file=sys.stderr, flush=True)

    def note(self, text: str) -> None:
        """Also goes into the report."""
        self.notes.append(text)
        self.say(text)

    def on_record(self, record: dict[str, Any]) -> None:
        number, score = record["round"], record.get("score")
        if number > self._shown and record["devices"]:
            self._shown = number
            loss = "" if record.get("loss") is None else f"loss {record['loss']:.3f}, "
            self.say(
                f"round {number}/{self._rounds}: {record['devices']} devices, "
                f"{loss}{record['seconds']:.1f} s"
            )
        if score is not None and number not in self._scored:
            self._scored.add(number)
            self.say(f"  score after round {number}: {score:.4f}")


def summary(report: dict[str, Any], out: Path) -> str:
    lines = [
        f"{report['metric']}: {report['score']:.4f} "
        f"({report['onnx_score']:.4f} on ONNX Runtime), "
        f"{report['trainable_parameters']:,} trainable parameters, {report['seconds']:.0f} s"
    ]
    if report["up_bytes"]:
        full = report["float32_bytes"]
        beside = report.get("traffic_note") or (
            f"float32 would cost {full / 1000:,.1f} KB each way, "
            f"{full / report['up_bytes']:,.1f} times as much up."
        )
        lines.append(
            f"Per device and round: {report['up_bytes'] / 1000:,.1f} KB up, "
            f"{report['down_bytes'] / 1000:,.1f} KB down. {beside}"
        )
    if report.get("epsilon") is not None:
        terms = "for each {unit}, at delta {delta:g}".format(**report["job"]["privacy"])
        lines.append(f"Privacy: epsilon {report['epsilon']:.3g} spent {terms}.")
    lines += [f"Bundle: {out / 'model'}", f"Report: {out / 'report.html'}"]
    return "\n".join(lines)
