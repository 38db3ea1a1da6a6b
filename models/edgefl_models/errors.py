"""The error that users are meant to read."""


class EdgeflError(Exception):
    """Something the user can fix. The message says where, what and what next."""
