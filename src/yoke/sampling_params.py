"""Where vLLM's users import these from."""

from yoke.frontend.params import RequestOutputKind, SamplingParams
from yoke.frontend.structured import GuidedDecodingParams, StructuredOutputsParams

__all__ = ["GuidedDecodingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
