"""A prompt's images: fetched, decoded, resized and given their places among its tokens."""
