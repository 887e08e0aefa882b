"""A batch's output file, which is also the record from which a run resumes."""

import codecs
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from cpuinfer.errors import CpuinferError
from cpuinfer.server.wire import Json, to_json

ID_PREFIX = "batch_req_"


class BatchOutput:
    """Results are added as they come, so an interruption loses none, and sorted at the end.

    Of a file's earlier results it keeps those that succeeded. A pipe only gets new ones, unsorted.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.spans: dict[str, tuple[int, int]] = {}  # Where each result is, by its id.
        self._places: dict[str, int] = {}  # The line of each earlier result.
        with self._writing():
            self._file = path.open("ab")
            self._regular = path.is_file() and not os.path.sameopenfile(self._file.fileno(), 1)
            if self._regular:
                with path.open("rb") as earlier:
                    self._scan(earlier)

    def keep(self, ids: Sequence[str]) -> None:
        """Leave in the file the results with these ids, in their order."""
        if strangers := self.spans.keys() - set(ids):
            raise self._taken(min(map(self._places.__getitem__, strangers)))
        if not self._regular:
            return
        path = self._path.resolve()
        draft = path.with_name(f".{path.name}.part")
        spans = {}
        with self._writing():
            with path.open("rb") as old, draft.open("wb") as new:
                for own_id in filter(self.spans.__contains__, ids):
                    start, length = self.spans[own_id]
                    data = os.pread(old.fileno(), length, start).strip() + b"\n"
                    spans[own_id] = new.tell(), len(data)
                    new.write(data)
                new.flush()
                os.fsync(new.fileno())
            shutil.copymode(path, draft)
            draft.replace(path)
            self._file.close()
            self._file, self.spans = path.open("ab"), spans

    def add(self, result: Json) -> None:
        data = to_json(result) + b"\n"
        with self._writing():
            self.spans[result["id"]] = self._file.tell() if self._regular else 0, len(data)
            self._file.write(data)
            self._file.flush()

    def close(self) -> None:
        with self._writing():
            self._file.close()

    def _scan(self, earlier: BinaryIO) -> None:
        opening, end = f'{{"id":"{ID_PREFIX}'.encode(), 0
        for number, saved in enumerate(earlier, 1):
            end += len(saved)
            data = saved.removeprefix(codecs.BOM_UTF8)
            try:
                result = json.loads(data)
                if not result["id"].startswith(ID_PREFIX):
                    raise self._taken(number)
                if result["error"] is None:
                    self.spans[result["id"]] = end - len(data), len(data)
                    self._places[result["id"]] = number
            except (ValueError, LookupError, TypeError, AttributeError):
                torn = data.strip(b" \r\n\0")[: len(opening)]
                if not opening.startswith(torn):
                    raise self._taken(number) from None

    def _taken(self, number: int) -> CpuinferError:
        return CpuinferError(
            f"line {number} of {self._path} is no result of these requests from this model, and "
            "would be lost; remove it, or name another output file"
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise CpuinferError(f"cannot write {self._path}: {error.strerror}") from None
