"""From the command line to samples, a table and a chart."""

import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from cpuinfer.checkpoint.hub import locate
from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.errors import CpuinferError
from cpuinfer.terminal import notice
from cpuinfer.text.tokenizer.tokenizer import Tokenizer, load_tokenizer

from . import random_model
from .cells import Cell, arrivals
from .driver import Driver
from .engines import EMBEDDERS, KINDS, VISION_ENGINES, Entrant, bench_program, entrants
from .flags import parser
from .machine import cpu_name
from .peers import GGUF_TYPES, Store
from .process import Process
from .results import Run
from .summary import summaries
from .table import markdown
from .workers.protocol import Setup

_CHECK_PROMPT = "The capital of France is"
_SPARE_TOKENS = 64  # For each sequence, as caches hold whole blocks.


@dataclass(frozen=True)
class Workload:
    description: str
    lengths: list[int]  # Of all sequences that a KV cache may have to hold.
    play: Callable[[Driver], None]


def main(words: Sequence[str]) -> int:
    try:
        arguments = parser().parse_args(words)
        if arguments.chart != "none" and not find_spec("matplotlib"):
            raise CpuinferError("the chart needs matplotlib: install it, or pass --chart none")
        if arguments.command != "report":
            return _measure(arguments, words)
        runs = [Run.load(path) for path in dict.fromkeys(arguments.files)]
        _check_baseline(arguments.baseline, [s.label for run in runs for s in run.samples])
        _report(runs, arguments)
        return 0
    except (CpuinferError, OSError) as error:
        print(f"compare: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _measure(arguments: Namespace, words: Sequence[str]) -> int:
    command = arguments.command
    field = _field(arguments)
    _check_baseline(arguments.baseline, [entrant.label for entrant in field])
    workloads = {"run": _cells, "serve": _serving, "embed": _embedding, "image": _image}
    workload = workloads[command](arguments, field)
    path = _output(arguments, "json")
    if path.exists() and not arguments.prepare:
        raise CpuinferError(f"{path} holds an earlier run: remove it, or choose another --output")

    folder = _model(arguments.model, arguments.cache, arguments.dtypes).absolute()
    common, tokenizer = Setup(str(folder), "", arguments.threads), None
    if workload.lengths:
        common, tokenizer = _generating(
            replace(common, serving=command == "serve"), workload.lengths
        )
    store = Store(arguments.cache, {"peers": arguments.peers_env, "ipex": arguments.ipex_env})
    launches = {entrant.label: entrant.launch(common, store) for entrant in field}
    if arguments.prepare:
        return 0

    run = Run(arguments.model, cpu_name(), arguments.threads, workload.description, list(words))
    driver = Driver(run, path, lambda e: Process(*launches[e.label], store.log(e.label)))
    by_dtype = [[e for e in field if e.dtype == dtype] for dtype in arguments.dtypes]
    try:
        for group in [field] if arguments.together else by_dtype:
            with driver.holding(group):
                if tokenizer:
                    driver.check(list(tokenizer.encode(_CHECK_PROMPT)), tokenizer.decode)
                workload.play(driver)
    except KeyboardInterrupt:
        notice("Interrupted.")
        if run.samples:
            _report([run], arguments)
        raise
    _report([run], arguments)
    return 1 if run.failures else 0


def _field(arguments: Namespace) -> list[Entrant]:
    """The engines that are named, and each `llama-bench` program that is not."""
    if kinds := {"embed": EMBEDDERS, "image": VISION_ENGINES}.get(arguments.command):
        return entrants(arguments.engines, arguments.dtypes, kinds)
    programs = [bench_program(*each) for each in getattr(arguments, "llama_bench", ())]
    named = {engine.partition(":")[0] for engine in arguments.engines}
    engines = arguments.engines + [kind.name for kind in programs if kind.name not in named]
    return entrants(engines, arguments.dtypes, [*KINDS, *programs])


def _model(name: str, cache: Path, dtypes: Sequence[str]) -> Path:
    if name not in random_model.CONFIGS:
        return locate(name)
    config = random_model.CONFIGS[name]
    if config["model_type"] != "llama" and not set(dtypes) <= set(GGUF_TYPES):
        raise CpuinferError(f"{name} takes only the --dtypes {', '.join(GGUF_TYPES)}")
    return random_model.built(config, cache / "models" / name)


def _generating(setup: Setup, lengths: list[int]) -> tuple[Setup, Tokenizer]:
    folder, longest = Path(setup.model), max(lengths)
    if config := random_model.CONFIGS.get(folder.name):
        vocab_size, context = config["vocab_size"], config["max_position_embeddings"]
    else:
        checkpoint = open_checkpoint(folder)
        folder = checkpoint.folder
        vocab_size, context = checkpoint.spec.vocab_size, checkpoint.context_length
    if longest > context:
        raise CpuinferError(
            f"the workload needs {longest} tokens of context, and the model has {context}"
        )
    held = sum(length + _SPARE_TOKENS for length in lengths) + 16 * _SPARE_TOKENS
    sized = replace(setup, vocab_size=vocab_size, context=longest, held_tokens=held)
    return sized, load_tokenizer(folder, vocab_size)


def _embedding(arguments: Namespace, _: Sequence[Entrant]) -> Workload:
    texts, rounds = arguments.texts, arguments.rounds
    description = f"{texts} texts of mixed lengths in one call, tokenising included."
    return Workload(description, [], lambda driver: driver.embed(texts, rounds))


def _image(arguments: Namespace, _: Sequence[Entrant]) -> Workload:
    for name in ("model.gguf", "mmproj.gguf"):
        if not Path(arguments.model, name).is_file():
            raise CpuinferError(f"--model must be a folder that has {name}")
    size = [arguments.width, arguments.height]
    description = f"From a JPEG file of {size[0]} by {size[1]} pixels to the first token."
    return Workload(description, [], lambda driver: driver.see(size, arguments.rounds))


def _cells(arguments: Namespace, _: Sequence[Entrant]) -> Workload:
    cells = list(dict.fromkeys(Cell.parse(text) for text in arguments.cells))
    rounds, steps = arguments.rounds, arguments.steps
    # A prefix cache also keeps every round's prefill, which must not push out a context.
    lengths = [cell.length(steps) for cell in cells for _ in range(cell.batch or rounds + 1)]
    description = f"Tokens/s; a decode sample is {steps} steps."
    return Workload(description, lengths, lambda driver: driver.measure(cells, rounds, steps))


def _serving(arguments: Namespace, field: Sequence[Entrant]) -> Workload:
    for entrant in field:
        if not entrant.kind.serves:
            raise CpuinferError(f"{entrant.kind.name} has no scheduler to serve requests with")
    prompts, outputs = arguments.prompt_tokens, arguments.output_tokens
    drawn = arrivals(arguments.requests, arguments.rate, prompts, outputs, arguments.seed)
    description = (
        f"{arguments.requests} requests at {arguments.rate:g} a second (seed {arguments.seed}), "
        f"with prompts of {prompts[0]} to {prompts[1]} tokens "
        f"and answers of {outputs[0]} to {outputs[1]}."
    )
    lengths = [prompt + output for _, prompt, output in drawn]
    return Workload(description, lengths, lambda driver: driver.serve(drawn, arguments.rounds))


def _check_baseline(baseline: str | None, labels: Sequence[str]) -> None:
    if baseline and not any(baseline in (label, label.partition("/")[0]) for label in labels):
        known = ", ".join(dict.fromkeys(labels))
        raise CpuinferError(f"--baseline {baseline} is not among the engines: {known}")


def _output(arguments: Namespace, suffix: str) -> Path:
    path = Path(f"{arguments.output}.{suffix}")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _report(runs: Sequence[Run], arguments: Namespace) -> None:
    parts = [summary for summary in summaries(runs) if summary.rows]
    if not parts:
        raise CpuinferError("there are no samples to report")
    text = "\n".join(markdown(summary, arguments.baseline) for summary in parts)
    print(text, end="")
    _output(arguments, "md").write_text(text)
    if arguments.chart != "none":
        from .chart import draw

        draw(parts, _output(arguments, arguments.chart))
