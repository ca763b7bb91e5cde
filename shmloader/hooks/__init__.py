"""Hooks in other libraries, which bring the native engine and the cache to a user's code.

`registry.py` lists the libraries, and turns their hooks on.
"""
