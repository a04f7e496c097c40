"""What one request may ask for. Each limit is above real use; docs/server.md lists them."""

MAX_BODY_BYTES = 16 * 2**20
MAX_PROMPTS = 2048  # in one HTTP request; `LLM.generate` takes any number
MAX_CHOICES = 1024  # `n`
MAX_MESSAGES = 16384
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024  # characters
MAX_STOP_TOKENS = 1024
MAX_LOGIT_BIASES = 4096
MAX_SALT_LENGTH = 1024  # characters
# Prompt tokens that an HTTP reply repeats, counting each choice and each alternative.
MAX_ECHOED_TOKENS = 2**22
