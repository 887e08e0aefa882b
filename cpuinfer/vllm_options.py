"""vLLM's flags and `LLM` arguments that are accepted so that its programs start."""

# These ask for what happens here anyway.
ALWAYS_TRUE = (
    "--disable-log-requests",
    "--no-enable-log-requests",
    "--disable-uvicorn-access-log",
    "--enable-auto-tool-choice",
    "--enable-chunked-prefill",
    "--enable-prompt-tokens-details",
    "--enable-reasoning",
    "--enable-tokenizer-info-endpoint",
)
# These mean nothing here, and get a notice.
IGNORED_SWITCHES = {
    "--trust-remote-code": "a checkpoint's code is never run",
    "--enforce-eager": "there are no CUDA graphs",
    "--worker-use-ray": "ranks run under MPI",
    "--disable-custom-all-reduce": "nothing is all-reduced",
    "--disable-frontend-multiprocessing": "HTTP is served from the first rank",
    "--enable-expert-parallel": "every rank holds a part of each expert",
    "--async-scheduling": "the scheduler has one mode",
}
IGNORED_OPTIONS = {
    "--gpu-memory-utilization": "--kv-cache-tokens sizes the KV pool",
    "--swap-space": "preempted sequences are recomputed",
    "--cpu-offload-gb": "the model runs on the CPU",
    "--block-size": "the page size is fixed",
    "--device": "the model runs on the CPU",
    "--distributed-executor-backend": "ranks run under MPI",
    "--guided-decoding-backend": "grammars are enforced by llguidance",
    "--load-format": "the format is detected",
    "--config-format": "config.json is always read",
    "--tokenizer-mode": "the tokenizer's kind is detected",
    "--limit-mm-per-prompt": "images are taken unless --language-model-only is given",
    "--max-loras": "any number of adapters share a batch",
    "--max-cpu-loras": "every loaded adapter stays in memory",
    "--max-lora-rank": "adapters of any rank up to 512 load",
    "--lora-dtype": "adapters are held in fp16",
    "--max-logprobs": "a request may ask for up to 20 alternatives",
    "--max-log-len": "prompts are never logged",
    "--uvicorn-log-level": "only warnings and errors are logged",
}
IGNORED = IGNORED_SWITCHES | IGNORED_OPTIONS
