"""Requests and replies that live only in memory, over a link that loses, repeats and reorders.

A call that gets its reply was carried out exactly once, and one that fails at most once. The
rules here do no I/O, and know neither what a request means nor who the two parties are.
"""
