"""The release. It is apart from `yoke` itself, so that any layer can import it."""

__version__ = "0.1.0"
