"""The measurements behind `yoke bench`."""
