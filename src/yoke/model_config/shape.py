"""What the rest of Yoke knows of a model, whatever its family."""

from typing import Annotated, Literal

import msgspec

from yoke.quantization import Quantization

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Activation = Literal["silu", "gelu_tanh"]

# By transformers' names.
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


class Rope(msgspec.Struct, frozen=True):
    """Rotary position embedding, under the checkpoint's names."""

    rope_theta: Positive
    rope_type: Literal["default", "linear", "llama3", "yarn"]
    factor: Positive = 1.0
    original_max_position_embeddings: Count = 8192
    # llama3
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # YaRN
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive = 1.0
    # M-RoPE: how many frequencies turn by a token's time, by its height and by its width.
    # Without `vision` it has no effect, as all three are the token's position.
    mrope_section: tuple[int, ...] = ()


class Moe(msgspec.Struct, frozen=True):
    """In a sparse layer, gated experts without biases take the place of the MLP."""

    experts: Count
    chosen: Count  # for each token
    width: Count  # an expert's hidden columns
    renormalize: bool
    layers: tuple[int, ...]  # the sparse ones


class Vision(msgspec.Struct, frozen=True):
    """The vision encoder, and how an image is prepared for it."""

    layers: Count
    width: Count
    heads: Count
    mlp_width: Count
    gated_mlp: bool  # with RMS norms; otherwise there are layer norms
    activation: Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]
    rope_theta: Positive
    output_width: Count
    patch_size: Count  # a patch's side, in pixels
    merge_size: Count  # a token's side, in patches
    frames: Count  # a patch's depth in time, which copies of a still image fill
    window: Count | None  # its side, in tokens
    whole_layers: tuple[int, ...]  # those that see the whole image even so
    image_token: int
    video_token: int
    min_pixels: Count  # of a resized image
    max_pixels: Count
    resample: int  # Pillow's filter
    # The encoder reads (byte * rescale - mean) / std.
    rescale: Positive
    mean: tuple[float, float, float]
    std: tuple[Positive, Positive, Positive]

    @property
    def parameters(self) -> int:
        """The weights of its matrices."""
        merged = self.width * self.merge_size**2
        layer = self.width * (4 * self.width + (2 + self.gated_mlp) * self.mlp_width)
        patches = 3 * self.frames * self.patch_size**2 * self.width
        return patches + self.layers * layer + merged * (merged + self.output_width)


class ModelConfig(msgspec.Struct, frozen=True):
    family: str  # the file in yoke/models
    vocab_size: Count
    max_positions: Count
    layers: Count
    width: Count
    heads: Count
    kv_heads: Count
    head_size: Count  # as the kernels and the cache have it, with `head_padding`
    mlp_width: Count
    norm_eps: float
    activation: Activation
    gated_mlp: bool
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    rope: Rope | None = None
    head_padding: int = 0  # zeros in each head
    head_norms: bool = False  # an RMS norm of each query and key
    attention_scale: Positive | None = None  # None is stored_head_size ** -0.5
    window: Count | None = None  # most positions that a token sees in `windowed_layers`
    windowed_layers: tuple[int, ...] = ()
    windowed_rope: Rope | None = None  # theirs, in place of `rope`
    overflows_float16: bool = False  # its activations do
    moe: Moe | None = None
    vision: Vision | None = None  # None with --language-model-only
    quantization: Quantization | None = None

    @property
    def stored_head_size(self) -> int:
        return self.head_size - self.head_padding
