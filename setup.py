"""Builds the native engine. If an extension does not compile, Pillow does its part instead."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("shmloader/imaging/csrc")


def homebrew_jpeg() -> list[Path]:
    """Return the folders of Homebrew's libjpeg-turbo, where Apple's compiler does not look."""
    if sys.platform != "darwin":
        return []
    prefixes = filter(None, [os.environ.get("HOMEBREW_PREFIX"), "/opt/homebrew", "/usr/local"])
    folders = (Path(prefix, "opt", "jpeg-turbo") for prefix in prefixes)
    return [folder for folder in folders if folder.is_dir()]


def extension(name: str, files: list[str], library: str, prefixes: list[Path]) -> Extension:
    return Extension(
        f"shmloader.imaging.{name}",
        [str(SOURCES / f"{file}.c") for file in files],
        depends=sorted(map(str, SOURCES.glob("*.h"))),
        libraries=[library],
        include_dirs=[str(prefix / "include") for prefix in prefixes],
        library_dirs=[str(prefix / "lib") for prefix in prefixes],
        # A fused multiply-add rounds differently from Pillow's and torchvision's arithmetic.
        extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden"],
        optional=True,
    )


KERNELS = ["kernels_module", "render", "taps", "rows_plain", "rows_avx2", "unfilter", "lookup"]
KERNELS += ["augment_module", "colour", "filters", "affine"]

setup(
    ext_modules=[
        extension("_kernels", KERNELS, "m", []),
        extension("_jpeg", ["jpeg_module", "jpeg_scan", "huffman"], "jpeg", homebrew_jpeg()),
    ]
)
