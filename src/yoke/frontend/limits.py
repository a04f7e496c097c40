"""What one request may ask for. Each limit is above real use; docs/server.md lists them."""

MAX_BODY_BYTES = 16 * 2**20
MAX_PROMPTS = 2048  # in one HTTP request; `LLM.generate` takes any number
MAX_CHOICES = 1024  # `n`
MAX_MESSAGES = 16384
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024  # characters
MAX_STOP_TOKENS = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 128  # characters
MAX_LOGIT_BIASES = 4096
MAX_SALT_LENGTH = 1024  # characters
# Prompt tokens that an HTTP reply repeats, counting each choice and each alternative.
MAX_ECHOED_TOKENS = 2**22
MAX_GRAMMAR_LENGTH = 2**20  # characters of a schema, a pattern or a grammar
MAX_ALTERNATIVES = 16384  # in `choice`
