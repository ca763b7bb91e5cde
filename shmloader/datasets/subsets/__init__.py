"""Parts of an image dataset: how their samples are chosen, and how they are loaded."""
