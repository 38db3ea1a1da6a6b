"""`device serve`: predictions and labelled rows over local HTTP. Nothing here needs torch."""
