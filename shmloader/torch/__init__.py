"""The drop-in for PyTorch's DataLoader. It needs the `torch` extra."""

from .loader import DataLoader
from .patching import accelerate as _accelerate
from .patching.installation import install, uninstall
from .verify import verify

__all__ = ["DataLoader", "install", "uninstall", "verify"]

_accelerate.patch_when_imported()
