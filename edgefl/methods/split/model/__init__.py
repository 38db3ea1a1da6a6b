"""A model cut between a device and the gateway.

The *head* runs from the input to the first cut, and is the device's. With two cuts the *body*
is the gateway's and the *tail* the device's; with one, the gateway has the tail.
"""
