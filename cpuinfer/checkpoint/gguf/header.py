"""Parses a GGUF file's header: its metadata, and where its tensors lie.

The gguf library believes the sizes that a header claims, and takes seconds over a vocabulary.
"""

import math
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.files.stored import FLOATS, DiskArray
from cpuinfer.checkpoint.files.text import refuse_pointer, require_size
from cpuinfer.checkpoint.files.versions import FileVersion
from cpuinfer.checkpoint.gguf.ollama import translate_metadata
from cpuinfer.checkpoint.quantized.packing import FP8
from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.matmul.gguf.layouts import BLOCK_FORMATS

_MAGIC = b"GGUF"
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q"}
_NUMBERS |= {12: "d"}
_STRING, _ARRAY = 8, 9
_FLOAT_TYPES = {0: FLOATS["fp32"], 1: FLOATS["fp16"], 30: FLOATS["bf16"], 43: FP8}
_TYPE_NAMES = {
    2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS",
    19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16",
    26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4",
    40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 142: "PQ2_0", 143: "PTQ1_0",
}  # fmt: skip
_Q2_0, _PQ2_0 = 42, 142
# Several times what any model needs, and few enough to read in seconds.
_MOST_BYTES, _MOST_VALUES, _MOST_ENTRIES = 1 << 27, 1 << 22, 1 << 16


class Gguf(NamedTuple):
    """The headers of a model's files.

    A quantised tensor's elements are its blocks: records whose one field names their type.
    """

    metadata: ConfigFields
    tensors: dict[str, DiskArray]
    files: tuple[FileVersion, ...]


def is_gguf(path: Path) -> bool:
    """Recognises a GGUF file by its first bytes or by its name."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(4) == _MAGIC:
            return True
    return path.suffix == ".gguf"


def parts_of(name: str) -> list[str]:
    """Returns the names of all the files of a split model, from any one of them."""
    if not ((part := _PART.fullmatch(name)) and int(part[2])):
        return [name]
    return [f"{part[1]}-{index + 1:05}-of-{part[2]}.gguf" for index in range(int(part[2]))]


def read_metadata(path: Path) -> ConfigFields:
    first_part = path.with_name(parts_of(path.name)[0])
    return _read(FileVersion.of(first_part), with_tensors=False)[0]


def read_gguf(path: Path) -> Gguf:
    files = tuple(FileVersion.of(path.with_name(name)) for name in parts_of(path.name))
    headers = [_read(file) for file in files]
    for index, (metadata, _) in enumerate(headers):
        place, count = (metadata.integer(key, 0, minimum=0) for key in ("split.no", "split.count"))
        if (place, count or 1) != (index, len(files)):
            raise CpuinferError(
                f"{metadata.file} is part {place + 1} of {count or 1}, which its name does not "
                "say; keep the parts of a model in one folder, under their own names"
            )
    tensors = {tensor.name: tensor for _, listed in headers for tensor in listed}
    if len(tensors) < sum(len(listed) for _, listed in headers):
        raise _damaged(path, "two tensors have the same name")
    return Gguf(headers[0][0], tensors, files)


def _damaged(path: Path, cause: str) -> CpuinferError:
    return CpuinferError(f"{path} is damaged: {cause}; download it again")


def _read(source: FileVersion, with_tensors: bool = True) -> tuple[ConfigFields, list[DiskArray]]:
    with source.open(buffering=-1) as file:
        return parse_header(source, file, with_tensors)


def parse_header(
    source: FileVersion, file: BinaryIO, with_tensors: bool = True
) -> tuple[ConfigFields, list[DiskArray]]:
    """Parses the header of `source`, whose bytes `file` reads."""
    path = source.path
    first = file.read(64)
    refuse_pointer(path, first)
    if not first.startswith(_MAGIC):
        raise CpuinferError(f"{path} is not a GGUF file; give one, or a model's folder")
    file.seek(len(_MAGIC))
    reader = _Reader(source, file)
    if (version := reader.number("I")) not in (2, 3):
        kind = f"of version {version}" if version < 1 << 24 else "for big-endian machines"
        raise CpuinferError(f"{path} is a GGUF file {kind}, which is not supported")
    tensors, keys = (reader.count("Q", _MOST_ENTRIES, kind) for kind in ("tensors", "keys"))
    values = {reader.name(): reader.value(reader.number("I")) for _ in range(keys)}
    metadata = translate_metadata(ConfigFields(values, str(path)))
    alignment = metadata.integer("general.alignment", 32)
    return metadata, reader.tensors(tensors, alignment) if with_tensors else []


class _Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: int
    offset: int


def _has_old_q2_0(entries: list[_Entry], data_bytes: int, alignment: int) -> bool:
    """Tells by the room that tensors take whether Q2_0's id stands for PQ2_0, as it first did."""

    def size(entry: _Entry, kind: int) -> int:
        block = BLOCK_FORMATS[_TYPE_NAMES[kind]].block
        return math.prod(entry.shape) // block.inputs * block.bytes

    ends = [entry.offset for entry in entries[1:]] + [data_bytes]
    return any(
        0 <= end - entry.offset - size(entry, _PQ2_0) < alignment
        and end - entry.offset < size(entry, _Q2_0)
        for entry, end in zip(entries, ends, strict=False)
        if entry.kind == _Q2_0
    )


class _Reader:
    def __init__(self, source: FileVersion, file: BinaryIO) -> None:
        self._source, self._path, self._size = source, source.path, source.size
        self._file = file
        self._at = file.tell()
        self._values_left = _MOST_VALUES

    def take(self, count: int) -> bytes:
        self._at += count
        if self._at > _MOST_BYTES:
            raise _damaged(self._path, f"its header claims over {_MOST_BYTES:,} bytes")
        require_size(self._path, self._size, self._at)
        return self._file.read(count)

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def count(self, code: str, most: int, things: str) -> int:
        if (count := self.number(code)) > most:
            raise _damaged(self._path, f"its header claims {count:,} {things}")
        return int(count)

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def name(self) -> str:
        if not (name := self.text()).isprintable() or len(name) > 256:
            raise _damaged(self._path, f"its header has the name {name[:40]!r}")
        return name

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            (value,) = self.values(kind, 1)
            # The shortest decimal of a float32 is what the config had before it was converted.
            return float(str(np.float32(value))) if _NUMBERS.get(kind) == "f" else value
        kind = self.number("I")
        count = self.count("Q", self._values_left, "values in a list")
        self._values_left -= count
        return self.values(kind, count)

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise _damaged(self._path, f"its header has a value of type {kind}")
        form = struct.Struct(f"<{count}{_NUMBERS[kind]}")
        return list(form.unpack(self.take(form.size)))

    def tensors(self, count: int, alignment: int) -> list[DiskArray]:
        entries = [_Entry(self.name(), *self._layout(), self.number("Q")) for _ in range(count)]
        start = end = self._at + -self._at % alignment
        if _has_old_q2_0(entries, self._size - start, alignment):
            entries = [e._replace(kind=_PQ2_0) if e.kind == _Q2_0 else e for e in entries]
        tensors = []
        for name, shape, kind, offset in entries:
            tensors.append(self._tensor(name, start + offset, shape, kind))
            if start + offset != end + -end % alignment:
                raise _damaged(self._path, f"tensor {name} does not follow the one before it")
            end = start + offset + tensors[-1].nbytes
        require_size(self._path, self._size, end if tensors else 0)
        return tensors

    def _layout(self) -> tuple[tuple[int, ...], int]:
        sizes = [self.number("Q") for _ in range(self.count("I", 4, "dimensions"))]
        return tuple(sizes[::-1]) or (1,), self.number("I")

    def _tensor(self, name: str, offset: int, shape: tuple[int, ...], kind: int) -> DiskArray:
        if kind in _FLOAT_TYPES:
            return DiskArray(name, self._source, offset, shape, _FLOAT_TYPES[kind])
        label = _TYPE_NAMES.get(kind, str(kind))
        if label not in BLOCK_FORMATS:
            raise CpuinferError(
                f"{self._path}: tensor {name} has type {label}, which is not supported; "
                f"choose a file with F32, F16, BF16, F8_E4M3, {', '.join(BLOCK_FORMATS)}"
            )
        block = BLOCK_FORMATS[label].block
        if shape[-1] % block.inputs:
            raise _damaged(self._path, f"the rows of tensor {name} are not whole {label} blocks")
        shape = (*shape[:-1], shape[-1] // block.inputs)
        return DiskArray(name, self._source, offset, shape, np.dtype([(label, "u1", block.bytes)]))
