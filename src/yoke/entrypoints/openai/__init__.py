"""The place of vLLM's OpenAI server."""
