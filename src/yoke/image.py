"""An image of a prompt, as it passes from the front end to a worker."""

import msgspec


class Image(msgspec.Struct, frozen=True):
    """Decoded and resized, so that its sides are multiples of the side that one token covers."""

    start: int  # the position of its first token in the prompt
    rows: int  # of tokens, which follow one another row by row
    columns: int
    pixels: bytes  # [height, width, 3]: red, green and blue, a byte each
    digest: bytes  # SHA-256 of the size and the pixels

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns
