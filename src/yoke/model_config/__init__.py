"""A checkpoint's config.json, read into the shape that planning and the models need.

It is read directly: transformers' `AutoConfig` imports torch, which costs the front end three
seconds. The defaults here are those of transformers, and a test holds them to it.
"""

from yoke.model_config.reader import read_model_config
from yoke.model_config.shape import Activation, ModelConfig, Moe, Rope, Vision

__all__ = ["Activation", "ModelConfig", "Moe", "Rope", "Vision", "read_model_config"]
