"""The feeder: the worker that reads files and hands samples to the decoders."""
