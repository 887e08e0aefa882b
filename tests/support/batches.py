"""Batch files, and runs of them in this process."""

import json
from contextlib import closing, contextmanager

from cpuinfer.loading.start import start_models
from cpuinfer.mpi.world import World
from cpuinfer.server.apis.context import Context
from cpuinfer.server.batch.job import BatchJob
from cpuinfer.server.config import ApiConfig


@contextmanager
def batch_context(model, **settings):
    config = ApiConfig(model=str(model), **settings)
    with (
        start_models(config, World.solo(), quiet=True) as models,
        closing(Context.open(config, models)) as context,
    ):
        yield context


def read(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


def run_batch(context, source, target):
    with closing(BatchJob(source, target)) as job:
        job.run(context)
    return read(target)
