"""The Python API: the server's engine, run in the caller's own process."""

from cpuinfer.llm.generate import GenerateMixin
from cpuinfer.llm.pooling import PoolingMixin


class LLM(GenerateMixin, PoolingMixin):
    """A loaded model. `settings` are the engine's flags, such as `dtype="int8"`.

    Calls that overlap, from threads or tasks, share batches. On several ranks, each constructs
    it, and only rank 0 returns: the others do their share of its work, and exit when it is closed.
    """
