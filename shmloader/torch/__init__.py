"""The drop-in for PyTorch's DataLoader. It needs the `torch` extra."""

from .loader import DataLoader
from .verify import verify

__all__ = ["DataLoader", "verify"]
