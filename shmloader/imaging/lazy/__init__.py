"""Lazy Pillow images: a user's own crops, flips and resizes are recorded, and run natively.

A Pillow image keeps its pixels in a C object, its core. A lazy image is an ordinary image with a
`Pending` in place of the core. Pillow's own Python code still checks the arguments and copies the
metadata, so only the work on the pixels is ours.
"""
