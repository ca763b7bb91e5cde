"""How the drop-in's batches get into a slot and out of it."""
