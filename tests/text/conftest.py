from functools import cache
from types import SimpleNamespace

import pytest

from cpuinfer.text.chat.template import load_template
from cpuinfer.text.grammars.compiler import Grammars
from cpuinfer.text.output.plan import plan_reply
from cpuinfer.text.tokenizer.tokenizer import load_tokenizer
from tests.support.masks import allowed_ids, split
from tests.support.output_formats import TOOLS, write_tokenizer


class Speaker(SimpleNamespace):
    """One family, asked one question with thinking on."""

    def plan(self, **options):
        return plan_reply(self.template, **{"tools": TOOLS, **options})

    def split(self, text, cut=False, **options):
        return split(self.plan(**options), text, prompt=self.prompt, cut=cut)

    def constraint(self, **options):
        return self.plan(**options).constraint(self.grammars, self.prompt)

    def may_say(self, constraint, text):
        constraint = constraint.fork()
        for token in self.tokenizer.encode(text):
            if token not in allowed_ids(constraint):
                return False
            constraint.advance(token)
        return self.tokenizer.eos_id in allowed_ids(constraint)


@pytest.fixture(scope="session")
def speaker(tmp_path_factory):
    @cache
    def make(family, effort="high", **settings):
        folder = tmp_path_factory.mktemp(family)
        tokenizer = load_tokenizer(folder, write_tokenizer(folder, family))
        template = load_template(tokenizer, **settings)
        question = [{"role": "user", "content": "What does <think> mean?"}]
        return Speaker(
            folder=folder,
            tokenizer=tokenizer,
            template=template,
            grammars=Grammars(tokenizer, [tokenizer.eos_id]),
            prompt=tuple(template.encode(question, reasoning_effort=effort)),
        )

    return make
