"""A batch's output file, which is also the record from which a run resumes."""

import codecs
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

from cpuinfer.errors import CpuinferError
from cpuinfer.server.batch.result import SavedResult, is_torn, parse_result
from cpuinfer.server.wire import Json, to_json


class BatchOutput:
    """The output file, locked from now until `close`, and unchanged until `resume`.

    Results are appended as they come, so an interruption loses none, and sorted at the end.
    A pipe or standard output only gets new results, unsorted.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.saved: list[SavedResult] = []
        self._spans: dict[int, tuple[int, int]] = {}  # Of each result, by its line in the input.
        self._end = 0  # Of the last whole result.
        with self._writing(), ExitStack() as undo:
            self._created = not path.exists()
            self._is_stream = not self._created and _is_stream(path)
            self._target = path.resolve()
            self._copy_path = self._target.parent / f".{self._target.name}.part"
            self._file = FileIO(path, "a") if self._is_stream else self._open_locked()
            undo.enter_context(self._file)
            if not self._is_stream:
                self._scan()
            undo.pop_all()

    def read(self, saved: SavedResult) -> Json:
        """The body of a saved result."""
        return json.loads(self._bytes(saved.span))["response"]["body"]

    def refusal(self, number: int, reason: str) -> CpuinferError:
        """The error for a line of this file that keeps the batch from resuming in it."""
        return CpuinferError(
            f"line {number} of {self.path} {reason}. The file is unchanged; to start anew, name "
            "another output file"
        )

    def resume(self, kept: Mapping[int, SavedResult]) -> None:
        """Resume from these results, each under its line in the input, and drop the others."""
        if self._is_stream:
            return
        self._spans = {number: saved.span for number, saved in kept.items()}
        with self._writing():
            self._copy_path.unlink(missing_ok=True)  # A run was killed while it sorted.
            self._file.truncate(self._end)
            if self._end and self._bytes((self._end - 1, 1)) != b"\n":
                self._append(b"\n")
        if len(kept) < len(self.saved):
            with suppress(OSError):  # Without room for a copy, the others stay until the end.
                self._rewrite()

    def add(self, number: int, result: Json) -> None:
        """Append the result of this line of the input. It replaces one that the line has."""
        data = to_json(result) + b"\n"
        with self._writing():
            self._spans[number] = self._append(data)

    def sort(self) -> None:
        """Leave one result for each line, in the input's order."""
        if self._is_stream:
            return
        try:
            if not self._is_sorted():
                self._rewrite()
        except OSError as error:
            raise CpuinferError(
                f"{self.path} has all its results, but the copy that puts them in order cannot be "
                f"written: {error.strerror}. Run the command again once it can"
            ) from None

    def close(self) -> None:
        with self._writing(), self._file:
            if self._created and self._is_in_place(self._file) and not self._size():
                self._target.unlink()

    def _open_locked(self) -> FileIO:
        while True:
            with ExitStack() as undo:
                file = undo.enter_context(FileIO(self._target, "a+"))
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise CpuinferError(
                        f"another run-batch is writing {self.path}; wait until it ends, or name "
                        "another output file"
                    ) from None
                if self._is_in_place(file):  # Or else its last holder has just replaced it.
                    undo.pop_all()
                    return file

    def _is_in_place(self, file: FileIO) -> bool:
        try:
            return os.path.samestat(os.fstat(file.fileno()), self._target.stat())
        except FileNotFoundError:
            return False

    def _scan(self) -> None:
        end = 0
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            for number, line in enumerate(file, 1):
                end += len(line)
                data = line.removeprefix(codecs.BOM_UTF8)
                if saved := parse_result(data, number, end - len(data)):
                    self.saved.append(saved)
                    self._end = end
                elif not is_torn(data):
                    raise self.refusal(number, "is no result of cpuinfer run-batch")

    def _append(self, data: bytes) -> tuple[int, int]:
        """Write all of `data` or none, and give its span."""
        start = 0 if self._is_stream else self._size()
        try:
            _write(self._file, data)
        except OSError:
            if not self._is_stream:
                self._file.truncate(start)
            raise
        return start, len(data)

    def _is_sorted(self) -> bool:
        end = 0
        for _, (offset, length) in sorted(self._spans.items()):
            if offset != end:
                return False
            end += length
        return end == self._size() and self._is_in_place(self._file)

    def _rewrite(self) -> None:
        """Replace the file with a sorted copy, which is locked before it takes the name."""
        spans = {}
        with ExitStack() as undo:
            copy = undo.enter_context(FileIO(self._copy_path, "a+", opener=_create_private))
            undo.callback(self._copy_path.unlink, missing_ok=True)
            fcntl.flock(copy, fcntl.LOCK_EX)
            end = 0
            for number, span in sorted(self._spans.items()):
                data = self._bytes(span).strip() + b"\n"
                _write(copy, data)
                spans[number] = end, len(data)
                end += len(data)
            os.fsync(copy.fileno())
            if self._is_in_place(self._file):
                shutil.copymode(self._target, self._copy_path)
            elif self._target.exists():
                raise CpuinferError(f"another file took the place of {self.path} during the run")
            self._copy_path.replace(self._target)
            undo.pop_all()
        self._file.close()
        self._file, self._spans = copy, spans

    def _bytes(self, span: tuple[int, int]) -> bytes:
        offset, length = span
        return os.pread(self._file.fileno(), length, offset)

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise CpuinferError(f"cannot write {self.path}: {error.strerror}") from None


def _is_stream(path: Path) -> bool:
    """Whether `path` is no regular file, or is the one that stdout or stderr goes to."""
    return not path.is_file() or any(os.path.samestat(path.stat(), os.fstat(fd)) for fd in (1, 2))


def _create_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_EXCL, 0o600)


def _write(file: FileIO, data: bytes) -> None:
    while data:
        data = data[os.write(file.fileno(), data) :]
