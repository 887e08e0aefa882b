"""One run of a batch, from its input file to its output file."""

import os
from collections import Counter
from pathlib import Path

from cpuinfer import terminal
from cpuinfer.errors import CpuinferError
from cpuinfer.server.apis.context import Context
from cpuinfer.server.batch.input import read_lines
from cpuinfer.server.batch.output import BatchOutput
from cpuinfer.server.batch.replay import check_by_replay
from cpuinfer.server.batch.result import SavedResult
from cpuinfer.server.batch.resume import check_origins, pair_with_lines
from cpuinfer.server.batch.runner import BatchRunner


class BatchJob:
    """A batch whose files are open, and have passed every check that needs no model."""

    def __init__(self, source: Path, target: Path) -> None:
        self._lines = read_lines(source)
        if os.path.isfile(target) and target.samefile(source):
            raise CpuinferError(f"{target} is the input file; name another for the output")
        self._output = BatchOutput(target)
        try:
            self._pairs = pair_with_lines(self._output, self._lines)
        except CpuinferError:
            self.close()
            raise
        # Results that only a replay can tell from another model's.
        self.unchecked = [(line, saved) for line, saved in self._pairs if saved.origin is None]
        self._cut_off: set[int] = set()  # Lines of the output.

    def close(self) -> None:
        self._output.close()

    def replay(self, context: Context) -> None:
        """Refuse the `unchecked` results unless the models of `context` gave them."""
        self._cut_off |= check_by_replay(context, self._output, self.unchecked)
        self.unchecked = []

    def run(self, context: Context) -> None:
        """Answer the lines that have no result yet, and sort the output."""
        self._cut_off |= check_origins(context, self._output, self._pairs)
        self.replay(context)
        earlier = {line.number: saved for line, saved in self._pairs}  # A line's last one counts.
        self._output.resume(earlier)
        done = {n: saved for n, saved in earlier.items() if saved.number not in self._cut_off}
        if earlier:
            terminal.notice(self._resuming(context, [*done.values()], len(earlier) - len(done)))
        left = [line for line in self._lines if line.number not in done]
        errors = []
        with terminal.progress("Requests", len(left)) as advance:
            for line, result in BatchRunner(context).results(left):
                # An answer that was cut off stays unless a better one comes.
                if not (result["error"] and line.number in earlier):
                    self._output.add(line.number, result)
                if result["error"]:
                    errors.append(result["error"])
                advance(1)
        self._output.sort()
        summary = f"{len(self._lines) - len(errors)} of {len(self._lines)} requests succeeded."
        if errors:
            summary += " " + min(errors, key=lambda error: error["line"])["message"]
        terminal.notice(summary)

    def _resuming(self, context: Context, kept: list[SavedResult], cut_off: int) -> str:
        text = f"Resuming: {len(kept)} of {len(self._lines)} requests already have their results."
        current = context.models.fingerprints.split()
        earlier = Counter(saved.fingerprint for saved in kept if saved.fingerprint not in current)
        if earlier:
            names = ", ".join(sorted(filter(None, earlier))) or "not recorded"
            text += f" {earlier.total()} of them keep an earlier fingerprint ({names})."
        if cut_off:
            text += f" Cut off by a smaller context, and run again: {cut_off}."
        return text
