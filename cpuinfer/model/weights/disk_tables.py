"""The tables that a plan reads from their files at every step."""

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.ops.embeddings.lookup import Lookup, make_lookup
from cpuinfer.model.weights.tensors import DiskTable, TableFile


class DiskTables:
    """Keeps tables' files open, and checks that the rows that a step read can be trusted."""

    def __init__(self) -> None:
        self.reads_end = 0  # No operation from this index on reads a table.
        self._tables: list[tuple[DiskTable, Lookup]] = []
        self._files: set[TableFile] = set()

    def add(self, table: DiskTable) -> Lookup:
        parts = [(part.file.descriptor, part.offset, part.rows) for part in table.parts]
        lookup = make_lookup(parts, table.dtype, table.columns, table.scale)
        self._tables.append((table, lookup))
        self._files.update(part.file for part in table.parts)
        return lookup

    def check(self) -> None:
        """Raise an error that names any file that was modified or could not be read."""
        for file in self._files:
            file.check()
        for table, lookup in self._tables:
            if lookup.failed.any():
                path = table.parts[int(lookup.failed.argmax())].file.path
                raise CpuinferError(
                    f"cannot read {path} any longer; check its disk and start again"
                )
