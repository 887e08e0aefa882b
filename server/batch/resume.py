"""Decides whether a batch may go on in an output file, and which of its results are final."""

from collections.abc import Sequence

from cpuinfer.server.apis.context import Context
from cpuinfer.server.batch.input import Line
from cpuinfer.server.batch.output import BatchOutput
from cpuinfer.server.batch.result import Origin, SavedResult
from cpuinfer.server.batch.runner import BatchRunner

Pair = tuple[Line, SavedResult]
NOT_REQUESTED = "is the result of a request that is not in the input, or has changed there"


def pair_with_lines(output: BatchOutput, lines: Sequence[Line]) -> list[Pair]:
    """Pair each saved success with its request. Another batch's file is refused."""
    by_id = {line.custom_id: line for line in reversed(lines) if _is_id(line.custom_id)}
    successes = [saved for saved in output.saved if not saved.failed]
    # Beside this batch's successes, an error may be that of a line which was since removed.
    must_match = successes or [saved for saved in output.saved if _is_id(saved.custom_id)]
    for saved in must_match:
        line = by_id.get(saved.custom_id) if _is_id(saved.custom_id) else None
        if line is None or saved.request not in (None, line.digest):
            raise output.refusal(saved.number, NOT_REQUESTED)
    return [(by_id[saved.custom_id], saved) for saved in successes]


def check_origins(context: Context, output: BatchOutput, pairs: Sequence[Pair]) -> set[int]:
    """Refuse results of other models or settings. Give the lines that a smaller context cut off."""
    runner = BatchRunner(context)
    models = context.models
    encoders = [Origin.of(encoder) for encoder in models.encoders]
    cut_off = set()
    for line, saved in pairs:
        origin = saved.origin
        if origin is None:
            continue
        candidates = encoders
        if not runner.is_for_encoder(line):
            candidates = [Origin.of(runner.generator_of(line))] if models.generator else []
        same_weights = [current for current in candidates if current.weights == origin.weights]
        if not same_weights:
            raise output.refusal(saved.number, "is another model's result")
        current = next((current for current in same_weights if _continues(current, origin)), None)
        if current is None:
            reason = (
                f"was answered under other settings ({origin.fingerprint}), such as --dtype, the "
                "chat template or sampling defaults; give that run's flags to resume"
            )
            raise output.refusal(saved.number, reason)
        if saved.cut_off and current.max_model_len > origin.max_model_len:
            cut_off.add(saved.number)
    return cut_off


def _continues(current: Origin, earlier: Origin) -> bool:
    """Whether a model with the same weights may add to the results of `earlier`."""
    if current.version != earlier.version:  # A release may change any default.
        return True
    # Some models take other RoPE factors for a longer context.
    same_config = current.config == earlier.config or current.max_model_len != earlier.max_model_len
    return same_config and current.settings == earlier.settings


def _is_id(value: object) -> bool:
    return isinstance(value, str | int)
