"""Makes a request runnable: renders and tokenises it, compiles its grammar, and checks it."""

import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from cpuinfer.engine.prediction import Prediction
from cpuinfer.engine.rules import BadWords
from cpuinfer.errors import FieldNames, RequestError
from cpuinfer.generation.generation import Generation, PreparedPrompt, about_prompt
from cpuinfer.generation.request import ChatOptions, Conversation, GenerationRequest
from cpuinfer.images.conversation import ConversationImages
from cpuinfer.loading.registry import ChatModel
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.text.grammars.compiler import Grammars
from cpuinfer.text.output.plan import ReplyPlan, plan_reply, plan_text
from cpuinfer.text.output.stops import StopStrings


class Preparer:
    """Prepares requests for one model, on any thread. All refusals before a run come from here."""

    def __init__(self, model: ChatModel) -> None:
        self._model = model
        self._grammars = Grammars(model.tokenizer, model.engine.eos_ids)

    def close(self) -> None:
        self._grammars.close()

    def params(self, given: Mapping[str, Any], **fallbacks: Any) -> SamplingParams:
        """Complete `given` from the served defaults, and then from `fallbacks`."""
        values = {"max_tokens": None, **fallbacks, **self._model.sampling_defaults}
        if values["max_tokens"]:
            values["max_tokens"] = min(values["max_tokens"], self._model.engine.max_model_len)
        return SamplingParams(**{**values, **given})

    def prepare(
        self, request: GenerationRequest, gone: threading.Event | None = None
    ) -> Generation:
        """Make a request runnable. This gives up soon after `gone` is set."""
        given, planned_for = request.params, None
        plan = self._plan(request, None)
        stop_strings = cache(StopStrings)  # Prompts with equal stop strings share an automaton.
        predicted, bad_words = cache(self._prediction), cache(self._bad_words)
        prompts: list[PreparedPrompt] = []
        choices = tokens = 0
        for number, source in enumerate(request.prompts):
            if gone and gone.is_set():
                raise RequestError("The client has left.")
            params = given if isinstance(given, SamplingParams) else given[number]
            if params.structured_outputs != planned_for:
                planned_for = params.structured_outputs
                plan = self._plan(request, planned_for)
            try:
                images = self._images(request.cache_salt)
                ids = self._encode(
                    source, request, plan, images, bool(params.truncate_prompt_tokens)
                )
                if params.truncate_prompt_tokens:
                    ids = self._truncated(ids, params, images)
                constraint = plan.constraint(self._grammars, ids, choices + params.n, gone)
                engine_request = self._model.engine.request(
                    ids,
                    params,
                    cache_salt=request.cache_salt,
                    constraint=constraint,
                    tiles=images.tiles if images else tuple,
                    adapter=request.adapters[number] if request.adapters else None,
                )
            except RequestError as error:
                raise about_prompt(error, number, len(request.prompts)) from None
            prediction = predicted(params.prediction) if params.prediction else None
            engine_request = replace(
                engine_request,
                open_ended=not plan.constrained,
                prediction=prediction,
                bad_words=bad_words(tuple(params.bad_words)) if params.bad_words else None,
            )
            tokens += len(engine_request.prompt)
            if number and request.max_prompt_tokens and tokens > request.max_prompt_tokens:
                raise RequestError(
                    f"The prompts have over {request.max_prompt_tokens} tokens together; "
                    "send fewer at a time.",
                    "prompt",
                )
            if params is given and params.seed is None and len(request.prompts) > 1:
                given = replace(params, seed=engine_request.seed)
            numbers = range(choices, choices + params.n)
            prompts.append(PreparedPrompt(engine_request, plan, stop_strings(params.stop), numbers))
            choices += params.n
        if request.echo:
            for prompt, source in zip(prompts, request.prompts, strict=True):
                whole = isinstance(source, str) and not prompt.request.params.truncate_prompt_tokens
                text = str(source) if whole else None
                echoed = self._model.tokenizer.echo(prompt.request.prompt, text)
                prompt.echo, prompt.echo_offsets = echoed
        return Generation(prompts, self._model.tokenizer)

    def render(
        self, messages: Conversation, chat: ChatOptions, limit: int, response_format: Any = None
    ) -> list[int]:
        """Return a conversation's token ids. More than `limit` are refused."""
        plan = self._plan_chat(chat, FieldNames(), response_format) if response_format else None
        return self._render(messages, chat, limit, plan, self._images(None))

    def _render(
        self,
        messages: Conversation,
        chat: ChatOptions,
        limit: int,
        plan: ReplyPlan | None,
        images: ConversationImages | None,
    ) -> list[int]:
        add_generation_prompt = chat.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not chat.continue_final_message
        return self._model.template.encode(
            messages,
            tools=chat.tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            kwargs=chat.template_kwargs,
            reasoning_effort=chat.reasoning_effort,
            call_or_json=bool(plan and plan.call_or_json),
            inline_reasoning=chat.inline_reasoning,
            limit=limit,
            images=images,
        )

    def _images(self, salt: str | None) -> ConversationImages | None:
        vision = self._model.vision
        domains = [domain.lower() for domain in self._model.config.allowed_media_domains]
        return ConversationImages(vision.processor, domains, salt) if vision else None

    def _truncated(
        self, ids: Sequence[int], params: SamplingParams, images: ConversationImages | None
    ) -> Sequence[int]:
        """Keep a prompt's last tokens: so many, or with -1 what leaves room for the answer."""
        kept = params.truncate_prompt_tokens or len(ids)
        if kept < 0:
            answer = 1 if params.max_tokens is None else params.max_tokens
            kept = self._model.engine.max_model_len - answer
            if kept < 1:
                message = f"max_tokens is {answer}, which leaves no room for a prompt; lower it."
                raise RequestError(message, "max_tokens")
        if len(ids) > kept and images and images.count:
            message = "truncate_prompt_tokens cannot cut a prompt that has images."
            raise RequestError(message, "truncate_prompt_tokens")
        return ids[-kept:]

    def _bad_words(self, words: Sequence[str]) -> BadWords:
        """Encode each word as it starts a text, and as it follows a space."""
        spellings = (space + word.lstrip() for word in words for space in ("", " "))
        tokenizer = self._model.tokenizer
        return BadWords(
            tokenizer.encode_midway(text) or tokenizer.encode(text, add_special_tokens=False)
            for text in spellings
        )

    def _prediction(self, text: str) -> Prediction:
        tokenizer = self._model.tokenizer
        ids = tokenizer.encode_parts(tokenizer.split(text), "prediction")
        return Prediction([token for token in ids if token < self._model.engine.vocab_size])

    def _plan(self, request: GenerationRequest, from_params: Any) -> ReplyPlan:
        if from_params and request.structured_outputs:
            message = "structured_outputs is given both in SamplingParams and beside them."
            raise RequestError(message, "structured_outputs")
        formats = request.response_format, from_params or request.structured_outputs
        if request.chat is None:
            return plan_text(*formats, request.field_names)
        return self._plan_chat(request.chat, request.field_names, *formats)

    def _plan_chat(
        self,
        chat: ChatOptions,
        names: FieldNames,
        response_format: Any,
        structured_outputs: Any = None,
    ) -> ReplyPlan:
        return plan_reply(
            self._model.template,
            response_format=response_format,
            structured_outputs=structured_outputs,
            tools=chat.tools,
            tool_choice=chat.tool_choice,
            parallel_tool_calls=chat.parallel_tool_calls,
            # Not every template has a switch, so reasoning that still begins is closed at once.
            thinking_budget=0 if chat.reasoning_effort == "none" else chat.thinking_budget,
            inline_reasoning=chat.inline_reasoning,
            names=names,
        )

    def _encode(
        self,
        source: Any,
        request: GenerationRequest,
        plan: ReplyPlan,
        images: ConversationImages | None,
        cuts: bool,
    ) -> Sequence[int]:
        limit = self._model.engine.max_model_len
        if cuts:
            limit = max(limit, request.max_prompt_tokens or sys.maxsize)
        if request.chat is not None:
            return self._render(source, request.chat, limit, plan, images)
        if isinstance(source, str):
            return self._model.tokenizer.encode(source, request.add_special_tokens, limit)
        return source
