"""Reads bytes from paths, URLs and archives. This package knows nothing about images."""
