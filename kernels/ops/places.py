"""Where rows lie in images. A step has these words for each row, or for none if all is text."""

from cpuinfer.kernels.runtime.plan import Rows, row
from cpuinfer.kernels.simd.native import Ints, as_ints, helper, present

PLACES = "places"  # The name of the input.
SPAN_KINDS = "span kinds"  # The name of the input that `SplitSpans` reads.

ROPE = 0  # Three words: its position on each axis of M-RoPE.
BUNDLE_ROPE = 3  # Three words: the M-RoPE position of its bundle's first token.
RUN_START = 6  # The first position of its image, window or run of text.
RUN_END = 7  # The position after that run, if the run sees itself; or else 0.
FEATURE = 8  # Its row among the step's image features, or -1.
SEEN_START = 9  # The first position that it sees.
CROSS_START, CROSS_END = 10, 11  # The positions that it cross-attends to, if any.
PLACE_WORDS = 12


@helper
def has_places(places: Rows) -> bool:
    return present(places) and places.count[0] > 0


@helper
def place_of(places: Rows, index: int) -> Ints:
    return as_ints(row(places, index))
