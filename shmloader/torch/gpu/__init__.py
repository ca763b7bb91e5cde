"""Decodes and resizes JPEGs in Triton, with Pillow's pixels."""
