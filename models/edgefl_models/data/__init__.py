"""Users' files: reading them, guessing what they teach, and dividing them."""

from edgefl_models.data.guessing import guess_data
from edgefl_models.data.profile import Profile, profile_data
from edgefl_models.data.reading import column_kinds, is_plain_text, read_table
from edgefl_models.data.splitting import Share, hold_out, partition
from edgefl_models.data.table import Columns, Table, TextColumn

__all__ = [
    "Columns",
    "Profile",
    "Share",
    "Table",
    "TextColumn",
    "column_kinds",
    "guess_data",
    "hold_out",
    "is_plain_text",
    "partition",
    "profile_data",
    "read_table",
]
