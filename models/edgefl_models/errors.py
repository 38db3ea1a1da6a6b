"""The error that users are meant to read."""


class EdgeflError(Exception):
    """Something the user can fix. The message says where, what and what next."""


class Unavailable(EdgeflError):
    """The input is in order, but another party, which the answer needs, does not do its part."""
