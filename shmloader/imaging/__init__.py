"""Decodes images and runs their crops, flips and resize, with Pillow or the native kernels."""
