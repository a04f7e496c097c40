"""Text in and text out: validation, templates, tokens and stop strings."""
