"""The stock model's tokens and arithmetic, worked out from its settings."""

from swinmesh.swin.settings import Resolution, Size, block_weights

TRAINING_FLOPS = 6
"""For each multiply-add of forward: it is two operations, and backward takes twice as many."""


def block_multiply_adds(width: int, hidden: int, window: Size) -> int:
    """Of one token's forward pass through a block: the linear layers, and attention's two."""
    return block_weights(width, hidden) + 2 * width * window[0] * window[1]


def padded_tokens(grid: Size, window: Size) -> int:
    """The slots of the windows that cover a grid of tokens."""
    return (grid[0] + -grid[0] % window[0]) * (grid[1] + -grid[1] % window[1])


def multiply_adds(resolution: Resolution) -> int:
    """Of one image's forward pass, without the head and without padding, as papers count."""
    size, model = resolution
    total = 0
    for stage, (grid, window) in enumerate(zip(model.grids(size), resolution.windows, strict=True)):
        width = model.width << stage
        entering = width * (2 * width if stage else model.in_chans * model.patch**2)
        blocks = model.depths[stage] * block_multiply_adds(width, model.hidden(stage), window)
        total += grid[0] * grid[1] * (entering + blocks)
    return total
