"""The fixed limits on one request. Body size, queue length and timeouts are settings."""

JSON_DEPTH = 200  # The JSON parser's own limit.
JSON_VALUES = 1048576
JSON_CONTAINERS = 131072  # Arrays and objects.
JSON_KEYS = 300000  # More than any vocabulary, for logit_bias.
CHOICES = 2048  # n x prompts.
ENCODER_INPUTS = 2048  # Texts to embed, or documents to rank.
PROMPT_TOKENS = 524288  # Of all prompts together, or to tokenize; one may always fill the context.
PROMPT_CHARACTERS = 2097152  # Of several prompts together.
TOKENIZE_CHARACTERS = 1048576  # Or eight for each token of the context.
REPLY_TOKENS = 4194304  # Repeated from the prompts, or held for a reply that is not streamed.
REPLY_LOGPROBS = 400000  # Likewise, with their alternatives.
LINE_TOKENS = 131072  # Repeated by each line of a streamed /generate with several choices.
STOP_STRINGS = 4096
STOP_CHARACTERS = 65536  # All stop strings together.
STOP_TOKEN_IDS = 4096
SALT_CHARACTERS = 1024
NAME_CHARACTERS = 256  # Of an adapter.
MARKDOWN_CHARACTERS = 131072  # That the page has formatted at a time.
INFILL_CHUNKS = 1024  # Of `input_extra`.
INFILL_FIELDS = 64  # Of `response_fields`.
STORE_RESPONSES = 16384  # Of /v1/responses, in all.
STORE_BYTES = 134217728
STORED_CONVERSATION_BYTES = 8388608
PREDICTION_CHARACTERS = 524288
