"""Walking a constraint as the engine does, without a model."""

import time

import numpy as np


def allowed_ids(constraint):
    while (mask := constraint.allowed()) is None:
        time.sleep(0.001)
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
