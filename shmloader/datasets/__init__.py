"""What the samples are, and where their bytes lie."""
