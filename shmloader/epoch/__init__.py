"""One pass over a dataset: its order, its iterator, its failed samples and its saved state."""
