"""The drop-in for PyTorch's DataLoader. It needs the `torch` extra."""

from .loader import DataLoader

__all__ = ["DataLoader"]
