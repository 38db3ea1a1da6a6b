"""A sum of integer vectors of which the gateway sees no part (Bonawitz 2017, Bell 2020).

A device adds two kinds of mask: one of its own, and one for each neighbour, which that neighbour
subtracts. Its neighbours hold shares of the secrets behind both. If its vector arrived, they give
up the first kind, and if not, the second; never both.
"""
