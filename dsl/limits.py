"""The limits on what Tilery accepts. Each lies far above real use, and is checked before the work is done."""

from tilery.dsl.errors import UnsupportedError

MAX_NODES = 200_000
"""In a graph or in a file, parameters included."""
MAX_RANK = 8
MAX_TENSOR_BYTES = 2**40
MAX_STEP = 2**24
"""A window's size, stride, dilation or padding, and the like. Products of them must fit 64 bits."""
MAX_DRAWN_BYTES = 2**32
"""Of one parameter that is initialized from a seed."""
MAX_EXPANDED_BYTES = 2**28
"""What an import may make beyond what its files hold: by folding, from sparse tensors, or by rereading."""
MAX_HEADER_BYTES = 100_000_000
"""Of a graph file's header, which is safetensors' own limit, or of a manifest or a file of records."""
MAX_SIZE_DEPTH, MAX_SIZE_LETTERS, MAX_SIZE_TERMS = 100, 200_000, 4096
"""Of the formula for one open size."""


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise UnsupportedError(f"the limit is {limit:,} {what}, and this has {count:,}")
