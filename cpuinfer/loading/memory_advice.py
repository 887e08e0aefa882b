"""Advice for a model that does not fit in memory: only changes that would save enough."""

from cpuinfer.kernels.layout import LANES
from cpuinfer.loading.resolve import ResolvedModel
from cpuinfer.model.run.sizing import Footprint, NotEnoughMemoryError, size_text
from cpuinfer.model.weights.loader import HIGH_PRECISION_DTYPES, Loader, storage
from cpuinfer.model.weights.tensors import MatrixSpec


def memory_advice(
    model: ResolvedModel,
    needs: Footprint,
    error: NotEnoughMemoryError,
    others: dict[str, int],
    loader: Loader,
) -> str:
    """Say how to save what is missing. `others` has the bytes of the models beside it, by cure."""
    kv_bytes, missing = error.kv_bytes, error.missing
    savings = dict(others)
    if model.role == "generator":
        flag = "--kv-cache-tokens" if model.config.kv_cache_tokens else "--max-model-len"
        savings[f"lower {flag}"] = kv_bytes - needs.state(1, 1)
        if min(model.config.batch_limits()) >= 16:  # A third of the buffers or more shrinks.
            savings["lower --max-num-seqs and --max-num-batched-tokens"] = needs.buffers // 3
        if not loader.experts_on_disk:
            room = f"{size_text(loader.bytes)} a rank"
            cure = f"keep its experts on disk with --weight-cache-dir DIR, which takes {room} there"
            savings[cure] = loader.expert_bytes
    if model.role != "draft":
        flag = "--retrieval-dtype" if model.flag else "--dtype"
        now = _matrix_bytes(model, model.dtype)
        for dtype in ("int8", "int4"):
            saved = int(needs.weights * (1 - _matrix_bytes(model, dtype) / now))
            if saved >= missing:
                break
        savings[f"use {flag} {dtype}"] = saved

    cures = [cure for cure, saved in savings.items() if saved >= missing]
    if not cures:
        cures = _together(savings, missing)
    if model.removal:
        cures.append(model.removal)
    elif needs.weights + kv_bytes > missing:
        cures.append("run on more hosts")
    return ", or ".join([*cures, f"free {size_text(max(missing, 10**6))} of memory"])


def _together(savings: dict[str, int], missing: int) -> list[str]:
    """Return the fewest changes that save enough together, as one cure; or none."""
    chosen = []
    for cure in sorted(savings, key=savings.__getitem__, reverse=True):
        chosen.append(cure)
        missing -= savings[cure]
        if missing <= 0:
            return [" and ".join(chosen)]
    return []


def _matrix_bytes(model: ResolvedModel, dtype: str) -> float:
    """Estimate the size of all matrices in `dtype`. Quantised ones keep their own format."""
    spec, tensors = model.checkpoint.spec, model.checkpoint.tensors
    total = 0.0
    for layer in (None, *range(len(spec.layers))):
        for role, entry in spec.tensors(layer).items():
            if not isinstance(entry, MatrixSpec):
                continue
            matrix = tensors.matrix(role, layer, 0 if entry.experts else None)
            held_as = HIGH_PRECISION_DTYPES.get(dtype, dtype) if entry.high_precision else dtype
            format, group = storage(matrix, held_as)
            panels = entry.outputs * max(entry.experts, 1) / LANES
            total += panels * format.panel_bytes(entry.inputs, group)
    return total
