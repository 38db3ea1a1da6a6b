"""`device doctor`. Native libraries load only in child processes, as they may crash."""
