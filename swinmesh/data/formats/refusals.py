"""Why a file or folder gives no split. Detection then tries the next one."""

from swinmesh.errors import UserError


class Unlabelled(UserError):
    """There are images, but nothing says what they show."""


class NotAList(UserError):
    """A table that names no image which is there."""


class NotText(UserError):
    """A list in an encoding that has to be named."""


class NoImages(UserError):
    """There is nothing to read."""
