"""Tool calls and reasoning: how each family of models writes them, and how a reply is taken apart."""
