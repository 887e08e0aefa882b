"""Fields of other servers and APIs that would change the answer, with their neutral values.

A request model that does not declare such a field refuses any other value of it.
"""

from collections.abc import Mapping
from typing import Any

NeutralValues = Mapping[str, tuple[Any, ...]]

# Those that would change the prompt.
PROMPT_FIELDS: NeutralValues = {
    # Chat Completions'
    **dict.fromkeys(("messages", "tools", "functions", "documents"), ([],)),
    **dict.fromkeys(("add_special_tokens", "continue_final_message"), (False,)),
    "add_generation_prompt": (True,),
    "chat_template_kwargs": ({},),
    "verbosity": ("medium",),
    # Completions'
    **dict.fromkeys(("prompt", "suffix"), ("",)),
    # Responses'
    **dict.fromkeys(("input", "previous_response_id", "conversation", "text"), ()),
    "instructions": ("",),
    "context_management": ([],),
    # Messages'
    **dict.fromkeys(("container", "compaction", "thread", "output_format"), ()),
    "system": ("", []),
    "mcp_servers": ([],),
    "output_config": ({},),
    # Switches for reasoning, which need a chat template
    **dict.fromkeys(("reasoning", "reasoning_effort", "thinking", "think", "enable_thinking"), ()),
    # Tools and presets that a service hosts
    **dict.fromkeys(("web_search_options", "search_parameters", "preset"), ()),
    **dict.fromkeys(("enable_search", "safe_prompt"), (False,)),
    "plugins": ([],),
    # Media
    **dict.fromkeys(("images", "image_data", "audio_data", "video_data"), ([],)),
    "multi_modal_data": ({},),
    # vLLM's, SGLang's, llama.cpp's and Ollama's
    **dict.fromkeys(("chat_template", "prompt_embeds", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("input_ids", "input_embeds", "session_params"), ()),
    **dict.fromkeys(("template", "system_prompt", "generation_prompt"), ("",)),
    **dict.fromkeys(("input_prefix", "input_suffix"), ("",)),
    **dict.fromkeys(("context", "input_extra"), ([],)),
    "raw": (False,),
    # OpenAI's Python client merges this into the body. Other clients send it as a field.
    "extra_body": ({},),
}

# Those that would change how tokens are chosen, or what the reply holds.
DECODING_FIELDS: NeutralValues = {
    # OpenAI's
    **dict.fromkeys(("audio", "moderation"), ()),
    **dict.fromkeys(("background", "echo", "logprobs", "top_logprobs"), (False,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("auto", "none")),
    "modalities": (["text"],),
    "parallel_tool_calls": (True,),
    # Limits on reasoning, and where it is shown
    **dict.fromkeys(("thinking_token_budget", "thinking_budget", "thinking_budget_tokens"), (-1,)),
    **dict.fromkeys(("reasoning_budget", "reasoning_budget_tokens"), (-1,)),
    **dict.fromkeys(("include_reasoning", "separate_reasoning"), (True,)),
    "reasoning_budget_message": ("",),
    "reasoning_format": ("auto", "deepseek", "parsed"),
    # vLLM's
    **dict.fromkeys(("prompt_logprobs", "structural_tag", "guided_whitespace_pattern"), ()),
    **dict.fromkeys(("logits_processors", "logprob_token_ids"), ([],)),
    **dict.fromkeys(("use_beam_search", "return_tokens_as_token_ids", "watermarking"), (False,)),
    **dict.fromkeys(("repetition_detection", "vllm_xargs"), ({},)),
    # llama.cpp's
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z"), (1,)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "dynatemp_range", "top_a"), (0,)),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "n_indent", "n_probs"), (0,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (0, -1)),
    **dict.fromkeys(("grammar_lazy", "post_sampling_probs"), (False,)),
    **dict.fromkeys(("lora", "grammar_triggers", "preserved_tokens"), ([],)),
    "adaptive_target": (-1,),
    "parse_tool_calls": (True,),
    # SGLang's
    **dict.fromkeys(("lora_path", "custom_logit_processor", "stop_regex"), ()),
    **dict.fromkeys(("no_stop_trim", "return_logprob", "return_hidden_states"), (False,)),
    "sampling_params": ({},),
    # Ollama's
    "format": ("",),
    # transformers' and TGI's
    **dict.fromkeys(("num_beams", "num_return_sequences"), (1,)),
    **dict.fromkeys(("parameters", "generation_config"), ({},)),
    "no_repeat_ngram_size": (0,),
}

# What a message of Chat Completions or Ollama may hold, and one of Responses or Messages cannot.
MESSAGE_FIELDS: NeutralValues = {
    **dict.fromkeys(("images", "tool_calls"), ([],)),
    **dict.fromkeys(("audio", "function_call"), ()),
    **dict.fromkeys(("reasoning", "reasoning_content", "thinking"), ("",)),
    **dict.fromkeys(("prefix", "partial"), (False,)),
}
