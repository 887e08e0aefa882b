"""A runner of integers only, for tests of scheduling: it checks every page that a step touches."""

from types import SimpleNamespace

import numpy as np

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.model.batch import Failure, Score, Token

VOCAB = 8
EOS = 0
POISON = 7  # Every row that sees this token fails. It is never drawn.


def drawn(history, seed, choice, banned=(), allowed=None):
    """Mostly a repeat of an earlier token, as in real text."""
    mask = -1 if allowed is None else int(allowed[0])
    options = [t for t in range(POISON) if t not in banned and mask >> t & 1]
    noise = hash((tuple(history), seed, choice)) >> 8
    if len(history) >= 3 and history[-3] in options and noise % 5:
        return history[-3]
    return options[noise // 5 % len(options)]


def logprob(history, token):
    return -float(hash((tuple(history), token)) % 1000)


class Ledger:
    """A slot of a page holds the whole prefix that ends there, so a wrong page cannot hide."""

    def __init__(self, pages=64, max_rows=256, max_outputs=64, context_length=1024, blunders=0):
        self.spec = SimpleNamespace(vocab_size=VOCAB)
        self.pages, self.context_length = pages, context_length
        self.max_rows, self.max_outputs = max_rows, max_outputs
        self.blunders = blunders  # As a draft model, it is wrong at every so many positions.
        self.slots = {}
        self.batches = []  # For each step, (position, tokens, outputs) of each span.
        self.fault = None  # Raised by the next step, before it stores anything.

    def run(self, spans, picks):
        if self.fault:
            fault, self.fault = self.fault, None
            raise fault
        assert 0 < sum(len(span.tokens) for span in spans) <= self.max_rows
        assert sum(span.outputs for span in spans) == len(picks) <= self.max_outputs
        self.batches.append([(span.position, len(span.tokens), span.outputs) for span in spans])

        written = set()
        for span in spans:
            assert 0 <= span.outputs <= len(span.tokens) > 0
            prefix = self.slots[self._slot(span, span.position - 1)] if span.position else ()
            for position, token in enumerate(span.tokens, span.position):
                slot, prefix = self._slot(span, position), (*prefix, token)
                assert slot not in written
                written.add(slot)
                self.slots[slot] = prefix

        histories = []
        for span in spans:
            end = span.position + len(span.tokens)
            assert end <= self.context_length
            whole = self.slots[self._slot(span, end - 1)]
            assert whole[span.position :] == tuple(span.tokens)
            for position in range(end):
                assert self.slots[self._slot(span, position)] == whole[: position + 1]
            histories += [whole[:length] for length in range(end - span.outputs + 1, end + 1)]
        return [self._pick(*row) for row in zip(histories, picks, strict=True)]

    def _slot(self, span, position):
        page = span.tables[0][position // PAGE_TOKENS]
        assert 0 <= page < self.pages
        return page, position % PAGE_TOKENS

    def _pick(self, history, pick):
        if POISON in history:
            return Failure("poisoned")
        if isinstance(pick, Score):
            return Token(pick.token, logprob(history, pick.token))
        assert tuple(pick.history) == history
        token = drawn(history, pick.seed, pick.choice, pick.banned, pick.allowed)
        if self.blunders and len(history) % self.blunders == 0:
            token = (token + 1) % VOCAB
        return Token(token, logprob(history, token))


class Parity:
    """A constraint: tokens alternate between odd and even. Its masks come after `delay` polls."""

    def __init__(self, delay=0, breaks_after=None, count=0):
        self.delay, self.breaks_after, self.count = delay, breaks_after, count
        self.polls = 0

    @staticmethod
    def mask(count):
        return np.array([0b0101010 if count % 2 == 0 else 0b1010100], np.uint32)

    def fork(self):
        return Parity(self.delay, self.breaks_after, self.count)

    def allowed(self):
        if self.count == self.breaks_after:
            raise CpuinferError("the grammar is stuck")
        self.polls += 1
        return self.mask(self.count) if self.polls > self.delay else None

    def advance(self, token):
        assert int(self.mask(self.count)[0]) >> token & 1
        self.count += 1
        self.polls = 0


def expected(request, choice, max_model_len):
    """A choice's tokens and finish reason, worked out without an engine."""
    params, history, tokens = request.params, list(request.prompt), []
    ends = {*params.stop_token_ids, *(() if params.ignore_eos else (EOS,))}
    while len(tokens) != params.max_tokens and len(history) < max_model_len:
        banned = {EOS, *params.stop_token_ids} if len(tokens) < params.min_tokens else ()
        allowed = Parity.mask(len(tokens)) if request.constraint else None
        token = drawn(history, request.seed, choice, banned, allowed)
        tokens.append(Token(token, logprob(history, token)))
        history.append(token)
        if token in ends:
            return tokens, "stop"
    return tokens, "length"


def expected_scores(prompt):
    return tuple(Token(prompt[i], logprob(prompt[:i], prompt[i])) for i in range(1, len(prompt)))


def drain(engine):
    updates = []
    while engine.busy:
        updates += engine.step()
    return updates


def tokens_of(updates, request, choice=0):
    return [t for u in updates if (u.request, u.choice) == (request, choice) for t in u.tokens]
