"""The datasets, which say what the samples are and where their files are stored."""
