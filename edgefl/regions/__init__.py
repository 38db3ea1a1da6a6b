"""A regional gateway's rules. To its root it is one device."""
