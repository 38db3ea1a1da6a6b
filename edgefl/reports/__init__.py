"""Pages that show a run or an audit. Each is one file, which loads nothing."""
