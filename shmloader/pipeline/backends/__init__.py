"""The two ways to run the workers: as processes, or as threads."""
