"""A runner of integers only, for tests of scheduling: it checks all state that a step touches."""

from collections import Counter
from types import SimpleNamespace

import numpy as np

from cpuinfer.config import EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.model.run.batch import NO_TABLE_INDEX, Failure, Score, StateGroup, Token
from cpuinfer.sampling_params import SamplingParams

VOCAB = 8
EOS = 0
POISON = 7  # Every row that sees this token fails. It is never drawn.
TEXT = [1, 2, 3, 4, 5] * 200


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
    """A cell holds the whole prefix that ends there, so a wrong page or slot cannot hide."""

    def __init__(
        self, pages=64, max_rows=256, max_outputs=64, context_length=1024, blunders=0, groups=None
    ):
        self.spec = SimpleNamespace(vocab_size=VOCAB)
        self.pages, self.context_length = pages, context_length
        self.groups = groups or (StateGroup(pages),)
        self.max_rows, self.max_outputs = max_rows, max_outputs
        self.head = self.images = self.adapters = None
        self.blunders = blunders  # As a draft model, it is wrong at every so many positions.
        self.cells = [{} for _ in self.groups]
        self.kept_tables = {}  # By table index and group, the table of pages that ranks would have.
        self.batches = []  # For each step, (position, tokens, outputs) of each span.
        self.fault = None  # Raised by the next step, before it stores anything.

    @property
    def computed(self):
        return sum(tokens for batch in self.batches for _, tokens, _ in batch)

    def cost(self, position, tokens):
        return tokens * (1 + (position + tokens / 2) / 2000)

    def run(self, spans, picks, inputs=None):
        if self.fault:
            fault, self.fault = self.fault, None
            raise fault
        assert 0 < sum(len(span.tokens) for span in spans) <= self.max_rows
        assert sum(span.outputs for span in spans) == len(picks) <= self.max_outputs
        for span in spans:
            assert 0 <= span.outputs <= len(span.tokens) > 0
            assert span.position + len(span.tokens) <= self.context_length
        self.batches.append([(span.position, len(span.tokens), span.outputs) for span in spans])

        indices = [span.table_index for span in spans if span.table_index != NO_TABLE_INDEX]
        assert len(set(indices)) == len(indices) and all(0 <= i < self.max_outputs for i in indices)
        seen = []
        for index, (group, cells) in enumerate(zip(self.groups, self.cells, strict=True)):
            parts = [(span.position, span.tokens, self._table(span, index)) for span in spans]
            seen.append((_recur if group.recurrent else _attend)(group, cells, parts))
        assert all(wholes == seen[0] for wholes in seen)
        histories = [
            whole[:length]
            for span, whole in zip(spans, seen[0], strict=True)
            for length in range(len(whole) - span.outputs + 1, len(whole) + 1)
        ]
        return [self._pick(*row) for row in zip(histories, picks, strict=True)]

    def _table(self, span, group):
        table = span.tables[group]
        if span.table_index != NO_TABLE_INDEX and not self.groups[group].recurrent:
            kept = self.kept_tables.get((span.table_index, group), [])[: span.kept]
            assert len(kept) == span.kept
            table = self.kept_tables[span.table_index, group] = kept + table[span.kept :]
        return table

    def _pick(self, history, pick):
        if POISON in history:
            return Failure("poisoned")
        if isinstance(pick, Score):
            return Token(pick.token, logprob(history, pick.token))
        assert tuple(pick.history) == history
        if pick.tally and pick.params.repeat_last_n > 0:
            prompted, answered, counts, _ = pick.tally
            window = sorted(Counter(history[-pick.params.repeat_last_n :]).items())
            assert not prompted and list(zip(answered, counts, strict=True)) == window
        elif pick.tally:
            prompted, answered, counts, _ = pick.tally
            prompt_length = len(history) - sum(counts)
            assert list(prompted) == sorted(set(history[:prompt_length]))
            answer = sorted(Counter(history[prompt_length:]).items())
            assert list(zip(answered, counts, strict=True)) == answer
        assert bool(pick.tally) == bool(pick.params.frequency_penalty)
        banned = () if pick.banned is None else pick.banned.tolist()
        token = drawn(history, pick.seed, pick.choice, banned, pick.allowed)
        if self.blunders and len(history) % self.blunders == 0:
            token = (token + 1) % VOCAB
        return Token(token, logprob(history, token))


class Sketch(Ledger):
    """Checks nothing, and so can take long sequences. Every token is 1."""

    def run(self, spans, picks, inputs=None):
        self.batches.append([(span.position, len(span.tokens), span.outputs) for span in spans])
        return [Token(1)] * len(picks)


def _attend(group, cells, parts):
    """Store every token, then read every window. Gives each span's whole sequence."""

    def cell(table, position):
        assert 0 <= table[position // PAGE_TOKENS] < group.size
        return table[position // PAGE_TOKENS], position % PAGE_TOKENS

    written, wholes = set(), []
    for start, tokens, table in parts:
        prefix = cells[cell(table, start - 1)] if start else ()
        for position, token in enumerate(tokens, start):
            place, prefix = cell(table, position), (*prefix, token)
            assert place not in written and len(prefix) == position + 1
            written.add(place)
            cells[place] = prefix
        wholes.append(prefix)
    for (start, _, table), whole in zip(parts, wholes, strict=True):
        for position in range(max(start + 1 - group.window, 0) if group.window else 0, len(whole)):
            assert cells[cell(table, position)] == whole[: position + 1]
    return wholes


def _recur(group, cells, parts):
    written = [slot for _, _, table in parts for slot in table[1:] if slot != -1]
    assert len(set(written)) == len(written) and all(0 <= slot < group.size for slot in written)
    wholes = []
    for start, tokens, (source, *targets) in parts:
        assert (source == -1) == (start == 0) and targets[-1] != -1
        assert source in targets or source not in written
        prefix = cells[source] if start else ()
        assert len(prefix) == start
        for token, target in zip(tokens, targets, strict=True):
            prefix = (*prefix, token)
            if target != -1:
                cells[target] = prefix
        wholes.append(prefix)
    return wholes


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


def make(ledger=None, **settings):
    ledger = ledger or Ledger()
    engine = Engine(ledger, EngineConfig(speculate="off", **settings), [EOS])
    engine.ignore_timing()
    return engine, ledger


def ask(engine, prompt, salt=None, constraint=None, **params):
    params = SamplingParams(**{"ignore_eos": True, "seed": 1, **params})
    return engine.request(prompt, params, cache_salt=salt, constraint=constraint)


def add(engine, *arguments, **options):
    request = ask(engine, *arguments, **options)
    engine.add(request)
    return request


def cached(engine, prompt, salt=None):
    add(engine, prompt, salt, max_tokens=1)
    return drain(engine)[0].cached_tokens


def drain(engine):
    updates = []
    while engine.busy:
        updates += engine.step()
    return updates


def tokens_of(updates, request, choice=0):
    return [t for u in updates if (u.request, u.choice) == (request, choice) for t in u.tokens]
