"""Why a file or folder gives no split. Detection then tries the next one."""

from swinmesh.errors import UserError


class Unlabelled(UserError):
    """There are images, but no labels."""


class NotAList(UserError):
    """A table that names no existing image."""


class NotText(UserError):
    """A list that cannot be decoded until `data.encoding` is set to its encoding."""


class NoImages(UserError):
    """There is nothing to read."""
