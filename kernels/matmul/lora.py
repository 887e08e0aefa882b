"""Low-rank adapters: a row's sums go on, from the base matrix's, over B (A x).

A and B are fp16 panels, and each of their outputs is one chain over ascending k. A row without an
adapter skips both.
"""

from cpuinfer.kernels.matmul.product import multiply
from cpuinfer.kernels.runtime.plan import Rows, row
from cpuinfer.kernels.simd.native import Bytes, Floats, Longs, Struct, as_ints, helper

NO_ADAPTER = 0  # A slot that stays empty.
SLOT, TOKEN = range(2)  # A row's two words: its adapter's slot, and its row before any grouping.
LINE_BYTES = 32  # Of a panel, for each input.


class LowRank(Struct):
    """One adapter's matrices for one product, with all experts' one after the other."""

    a: Bytes  # [expert][rank / 16][inputs][16]
    b: Bytes  # [expert][the product's panels][rank][16]
    rank: int  # Whole panels; 0 if it leaves this product alone.


class Lora(Struct):
    """The adapters of one product."""

    slots: LowRank
    words: Rows  # For each row of the product.
    active: Longs  # [1]: whether any row of this step has an adapter.
    low: Rows  # A x, from `Shrink`.
    product: int


@helper
def same_adapter(lora: Lora, first: int, stop: int) -> tuple[LowRank, int]:
    """Return the adapter of row `first`, and the end of the run of rows that share it."""
    slot, end = as_ints(row(lora.words, first))[SLOT], first + 1
    while end < stop and as_ints(row(lora.words, end))[SLOT] == slot:
        end += 1
    return lora.slots + slot, end


@helper
def expand(
    lora: Lora, first: int, rows: int, panel: int, panels: int, sums: Floats, stride: int
) -> None:
    """Continue the `sums` of these rows and panels, which count from the first expert's."""
    start = first
    while start < first + rows:
        adapter, end = same_adapter(lora, start, first + rows)
        if adapter.rank:
            panel_bytes = adapter.rank * LINE_BYTES
            b = adapter.b + panel * panel_bytes
            multiply(
                lora.product, end - start, panels, sums + (start - first) * stride, stride,
                row(lora.low, start), lora.low.stride, b, panel_bytes,
                0, adapter.rank, True, as_ints(b), 0,
            )  # fmt: skip
        start = end
