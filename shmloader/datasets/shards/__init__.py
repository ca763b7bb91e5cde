"""ImageShards, the dataset of WebDataset tars."""
