"""Who holds what, and the worker processes that hold it."""
