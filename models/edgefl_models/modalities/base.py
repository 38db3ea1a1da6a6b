"""What every kind of input provides."""


class Modality:
    """A kind of input."""
