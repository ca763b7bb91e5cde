"""Benchmarks: every loader in a fresh process, in alternating order, on the same files."""
