"""How an image dataset shows itself: as a line of text, and as a sheet of samples."""
