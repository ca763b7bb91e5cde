"""What a batch is on its way through the pipeline, and how its samples lie in a slot."""
