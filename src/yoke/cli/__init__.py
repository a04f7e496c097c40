"""The `yoke` command."""
