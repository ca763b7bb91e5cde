"""Brings files into the page cache before a dataset opens them, once storage has proved slow."""
