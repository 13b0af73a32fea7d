"""Fewer options than a card would get, for tests that should not build or run them all."""

from functools import cache

from swinmesh.swin.fused import candidates

_ALL = candidates.on_triton


def only(*indices):
    """Use it in place of `candidates.on_triton`. Each step keeps the options at `indices`."""

    def shortened(backend):
        lists = backend.options.items()
        return type(backend)({s: tuple(dict.fromkeys(o[i] for i in indices)) for s, o in lists})

    return cache(lambda shape, device: tuple(map(shortened, _ALL(shape, device))))
