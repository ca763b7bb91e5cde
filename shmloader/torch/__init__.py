"""The drop-in for PyTorch's DataLoader. It needs the `torch` extra."""

from .loader import DataLoader
from .patching.installation import install, uninstall
from .patching.report import report
from .verify import verify

__all__ = ["DataLoader", "install", "report", "uninstall", "verify"]
