"""Changes PyTorch and Accelerate in place, so that their loaders run on our pipeline."""
