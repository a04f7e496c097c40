"""Finds out why an engine does not start, from its host or from its log."""
