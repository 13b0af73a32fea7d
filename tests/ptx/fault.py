"""What the emulator raises on a broken kernel."""


class Fault(AssertionError):
    """A race, or an access that is out of bounds or misaligned."""
