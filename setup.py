"""Builds the native engine. If an extension does not compile, Pillow does its part instead."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup

PACKAGE = Path("shmloader")
SOURCES = {path.stem: path for path in PACKAGE.glob("*/csrc/*.c")}


def homebrew_jpeg() -> list[Path]:
    """Return the folders of Homebrew's libjpeg-turbo, where Apple's compiler does not look."""
    if sys.platform != "darwin":
        return []
    prefixes = filter(None, [os.environ.get("HOMEBREW_PREFIX"), "/opt/homebrew", "/usr/local"])
    folders = (Path(prefix, "opt", "jpeg-turbo") for prefix in prefixes)
    return [folder for folder in folders if folder.is_dir()]


def extension(name: str, files: list[str], libraries: list[str], prefixes: list[Path]) -> Extension:
    """`name` is the module's path in the package, and `files` are in any of the folders csrc."""
    return Extension(
        f"shmloader.{name}",
        [str(SOURCES[file]) for file in files],
        depends=sorted(map(str, PACKAGE.glob("*/csrc/*.h"))),
        libraries=libraries,
        include_dirs=[str(prefix / "include") for prefix in prefixes],
        library_dirs=[str(prefix / "lib") for prefix in prefixes],
        # A fused multiply-add rounds differently from Pillow's and torchvision's arithmetic.
        extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden"],
        optional=True,
    )


RENDER = ["render", "taps", "lookup", "rows_plain", "rows_avx2", "rows_neon"]

UNFILTER = ["unfilter", "unfilter_avx2", "unfilter_neon"]

PNG = ["png_decode", "inflate", "inflate_tables", "adler32", *UNFILTER]

AUGMENT = ["augment_module", "colour", "filters", "affine"]

JPEG = ["jpeg_decode", "jpeg_libjpeg", "jpeg_avx2", "jpeg_scan", "jpeg_entries", "huffman"]

RUN = ["run_module", "run", "packet", "tap_rows", "steps", "twister", "exif", *RENDER]

setup(
    ext_modules=[
        extension("imaging._kernels", ["kernels_module", *RENDER, *PNG, *AUGMENT], ["m"], []),
        extension("imaging._jpeg", ["jpeg_module", *JPEG, *RUN], ["jpeg", "m"], homebrew_jpeg()),
        extension("storage._files", ["files_module"], [], []),
        extension("rng._seeding", ["seeding_module", "twister"], [], []),
    ]
)
