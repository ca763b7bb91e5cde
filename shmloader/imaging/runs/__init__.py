"""Loads a run of JPEG samples in one native call, with no Python between the images."""
