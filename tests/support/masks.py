"""Walking a constraint as the engine does, and parsing answers, without a model."""

import re
import time

import numpy as np

from cpuinfer.engine.request import EngineRequest
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.text.output.events import Call, Reasoning, Text, joined


def allowed_ids(constraint):
    while (mask := constraint.allowed()) is None:
        time.sleep(0.0002)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def accepts(constraint, tokenizer, text):
    """Whether `text` can be written to its end, taking the longest allowed token each time."""
    constraint, rest = constraint.fork(), text.encode()
    while rest:
        fitting = [t for t in allowed_ids(constraint) if rest.startswith(tokenizer.token_bytes(t))]
        if not fitting:
            return False
        token = max(fitting, key=lambda t: len(tokenizer.token_bytes(t)))
        constraint.advance(int(token))
        rest = rest[len(tokenizer.token_bytes(token)) :]
    return tokenizer.eos_id in allowed_ids(constraint)


def random_answer(constraint, tokenizer, seed):
    """The ids of a random text that the constraint allows, without the EOS that ends it."""
    constraint, random, ids = constraint.fork(), np.random.default_rng(seed), []
    while (token := int(random.choice(allowed_ids(constraint)))) != tokenizer.eos_id:
        constraint.advance(token)
        ids.append(token)
        assert len(ids) < 5000
    return ids


def read(plan, chunks, prompt=(1, 2), cut=False):
    """The reasoning, the content, and each call's id, name and arguments."""
    parser = plan.parser(EngineRequest(tuple(prompt), SamplingParams(), 0), 0)
    parts = [part for chunk in chunks for part in parser.feed(chunk)]
    parts += parser.feed("", final=True, cut=cut)
    deltas = [part for part in parts if isinstance(part, Call)]
    calls = [
        (first.id, first.name, "".join(d.text for d in deltas if d.index == first.index))
        for first in deltas
        if first.name
    ]
    return joined(parts, Reasoning), joined(parts, Text), calls


def split(plan, text, **options):
    """Reasoning, content and (name, arguments) pairs, which must not depend on the chunks."""
    reasoning, content, calls = whole = read(plan, [text], **options)
    threes = [text[i : i + 3] for i in range(0, len(text), 3)]
    assert read(plan, text, **options) == read(plan, threes, **options) == whole
    assert len({call[0] for call in calls}) == len(calls)
    assert all(re.fullmatch("[a-z0-9]{9}", call[0]) for call in calls)
    return reasoning, content, [call[1:] for call in calls]


def parse(plan, text):
    """For an answer with no reasoning. Beside calls, no content is None."""
    reasoning, content, calls = split(plan, text)
    assert not reasoning
    return content or (None if calls else ""), calls
