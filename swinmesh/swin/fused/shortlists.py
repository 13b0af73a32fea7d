"""The options for each step of a branch on a card, with the likely best first.

`benchmarks/simulator` ranked them, and `model.kernels=auto` lets the card decide. Each tile costs
every user a build, so a list holds only tiles that win on some card or at some batch size.
"""

from typing import TYPE_CHECKING

from swinmesh.swin.fused.kernels import attention
from swinmesh.swin.fused.kernels.options import CUBLAS, Card, Option, Tile
from swinmesh.swin.fused.kernels.tiles import cover, halves

if TYPE_CHECKING:
    from swinmesh.swin.fused.candidates import Shape

Shortlists = dict[str, tuple[Option, ...]]

NARROW, MEDIUM = 128, 256
"""Up to these widths, a tile holds whole rows: several programs' tiles, or at least one's."""
_SQUARE, _WIDE = Tile(128, 128, 64, 8, 3, 128), Tile(128, 256, 64, 8, 4)


def of(shape: "Shape", card: Card) -> Shortlists:
    """A step that no tile fits is left out, and with it the back end that needs it."""
    lists = _Lists(shape, card)
    steps = {"attention": lists.attention, "mlp": lists.mlp, "merge": lists.merge}[shape.kind]()
    return {step: tuple(dict.fromkeys(options)) for step, options in steps.items() if options}


class _Lists:
    def __init__(self, shape: "Shape", card: Card) -> None:
        self.shape, self.card, self.width = shape, card, shape.width
        self.whole = sum(halves(shape.width))
        """The columns of a tile of whole rows."""
        self.half = shape.dtype.itemsize == 2
        self.hopper = card.capability == 90

    def merge(self) -> dict[str, list[Option]]:
        return {
            "first": [CUBLAS],
            "first's input": [CUBLAS],
            "first's weight": self._weights(self.shape.inner, self.width),
        }

    def attention(self) -> dict[str, list[Option]]:
        shape = self.shape
        depth = shape.inner // (3 * shape.heads)
        tiles = attention.tiles(shape.area, depth, shape.dtype, shape.post_norm, self.card)
        steps = self._layers(shape.inner // 3) | {
            "attention": [*tiles[0]],
            "attention's input": [*tiles[1]],
        }
        small = shape.area <= 64 and not shape.padded and depth in (16, 32)
        if self.half and small and self.width <= 96:  # Past that, it is no faster.
            steps["forward"] = [Tile(cover(shape.area), stages=1, registers=168)]
        return steps

    def mlp(self) -> dict[str, list[Option]]:
        steps = self._layers(self.shape.inner)
        if not self.half:
            if self.width <= 64:
                steps["forward"] = steps["input"] = [Tile(64, 32, warps=8)]
                steps["weights"] = [Tile(0, 64, 16, warps=8)]
        elif self.width <= NARROW:
            roomy = self.width <= 96
            steps["forward"] = [Tile(64, 32, 0, 4, 3, 128 if roomy else 168)]
            steps["input"] = [Tile(64, 32, 0, 4, 3 if roomy else 2, 168)]
            steps["weights"] = [Tile(0, 64, 64 if roomy and self.hopper else 32, 4, 3)]
        elif self.width <= 192:
            tile, weights = Tile(128, 32, 0, 8, 3), 2 * 32 * self.whole
            steps["forward"] = self._fitting(tile, weights, 128 * self.whole)
            steps["hidden"] = self._fitting(tile, weights, 128 * (2 * self.whole + 32))
        return steps

    def _layers(self, mixed: int) -> dict[str, list[Option]]:
        """`mixed` is the number of the second layer's inputs."""
        shape = self.shape
        return {
            "first": self._expanding(gathers=True, backward=False),
            "second": self._contracting(mixed, norm=False),
            "second's input": self._expanding(gathers=not shape.post_norm, backward=True),
            "second's weight": self._weights(self.width, mixed),
            "first's input": self._contracting(shape.inner, norm=not shape.post_norm),
            "first's weight": self._weights(shape.inner, self.width),
        }

    def _expanding(self, *, gathers: bool, backward: bool) -> list[Option]:
        """A product whose input has the stream's width."""
        has_gelu = self.shape.kind == "mlp"
        if not self.half:
            whole = gathers and self.width <= NARROW
            return [CUBLAS, Tile(64, 32, warps=8) if whole else Tile(64, 64, 32, 8)]
        if gathers and self.width <= (192 if has_gelu else MEDIUM):
            rows = 128 if self.width <= 192 else 64
            tile = Tile(rows, 32, 0, rows // 16, 3, 128)
            return [*self._fitting(tile, 32 * self.whole, rows * (self.whole + 32)), CUBLAS]
        if not has_gelu:
            return [CUBLAS]
        if not self.hopper:
            return [*self._products(_SQUARE), CUBLAS]
        largest = Tile(256, 128, 64, 16, 4, 128) if backward else _WIDE
        return [*self._products(largest, _SQUARE), CUBLAS]

    def _contracting(self, inputs: int, *, norm: bool) -> list[Option]:
        """A product whose output has the stream's width. A norm's gradient needs whole rows."""
        whole = self.whole
        if not self.half:
            return [CUBLAS, Tile(64, whole if self.width <= NARROW else 64, 32, 8)]
        if self.width <= NARROW:
            tile = Tile(64, whole, 32, 4, 3, 168 if norm else 128)
        elif self.width <= 192:
            tile = Tile(64, whole, 64, 8, 3, 128)
        elif norm:
            return [CUBLAS]
        else:
            tile = _WIDE if self.hopper and self.width % 256 == 0 else _SQUARE
        ours = self._products(tile)
        return [CUBLAS, *ours] if inputs > 2048 else [*ours, CUBLAS]

    def _weights(self, outputs: int, inputs: int) -> list[Option]:
        """The gradients of a weight, [outputs, inputs], and of its bias."""
        if not self.half:
            return [CUBLAS, Tile(min(64, cover(outputs)), min(64, cover(inputs)), 32, 4, 3)]
        columns = sum(halves(inputs)) if inputs <= 256 else 192 if inputs % 256 else 256
        tile = Tile(min(128, cover(outputs)), columns, 64, 8, 4)
        ours = self._fitting(tile, tile.depth * (tile.rows + columns), 1024)
        if self.width <= MEDIUM or (self.width <= 512 and outputs == 4 * inputs):
            return [*ours, CUBLAS]  # cuBLAS would need another pass for the bias.
        return [CUBLAS]

    def _products(self, *tiles: Tile) -> list[Option]:
        """For `products.linear`, which finishes one tile while the next one's operands arrive."""
        return [
            fitting
            for tile in tiles
            for fitting in self._fitting(
                tile, tile.depth * (tile.rows + tile.columns), 64 * max(128, tile.rows)
            )
        ]

    def _fitting(self, tile: Tile, streamed: int, resident: int) -> list[Option]:
        """The tile with as many of its stages as shared memory holds, if that is two or more.

        `streamed` values are loaded in each stage, and `resident` ones stay for the whole loop.
        """
        buffers = (self.card.shared // self.shape.dtype.itemsize - resident) // streamed
        stages = buffers + (self.card.capability in range(80, 90))  # Ampere holds one in registers.
        return [tile._replace(stages=min(tile.stages, stages))] if stages >= 2 else []
