"""What one request may ask for. Each limit is above real use, and the docs list them."""

MAX_BODY_BYTES = 16 * 2**20
MAX_BODY_BYTES_WITH_IMAGES = 64 * 2**20  # for a model that reads them
# Characters of a prompt, or 16 for each token of the context if that is more. Tokenizing one takes 140 bytes.
MAX_TOKENIZED_LENGTH = 2**22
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

MAX_GRAMMAR_LENGTH = 2**19  # characters of a schema, a pattern or a grammar
MAX_ALTERNATIVES = 16384  # in `choice`
MAX_OPTIONAL_PARTS = 4096  # of a pattern; llguidance's memory grows as the square of a run of them
# GBNF is translated in Python, in time that grows as the product of these two.
MAX_GBNF_LENGTH = 2**16
MAX_GBNF_RULES = 512

MAX_IMAGES = 128  # in a prompt, unless --limit-mm-per-prompt says otherwise
MAX_IMAGE_BYTES = 32 * 2**20  # of a file
MAX_IMAGE_PIXELS = 2**26  # before it is resized
# All the images of a prompt together:
MAX_PROMPT_IMAGE_BYTES = 128 * 2**20
MAX_PROMPT_IMAGE_PIXELS = 2**30
FETCH_SECONDS = 30
MAX_REDIRECTS = 5
