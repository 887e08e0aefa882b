"""The fixed limits on one request. Body size and queue length are settings."""

JSON_DEPTH = 200  # The JSON parser's own limit.
CHOICES = 2048  # n x prompts.
ECHOED_TOKENS = 4194304  # Prompt tokens that a reply repeats, over all choices and alternatives.
STOP_STRINGS = 4096
STOP_CHARACTERS = 65536  # All stop strings together.
UNREAD_TOKENS = 65536  # How far a stream's reader may fall behind before the stream is ended.
