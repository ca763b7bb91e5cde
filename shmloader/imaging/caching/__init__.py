"""The decode cache: it keeps the pixels that a user's own dataset decodes, keyed by their bytes."""
