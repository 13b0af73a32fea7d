"""`swinmesh align`: our training step beside timm's, and the first place where they part."""

from swinmesh.lazy import exports

__getattr__ = exports(__name__, run="command", preflight="command")
