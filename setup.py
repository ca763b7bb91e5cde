"""Builds the native engine. If an extension does not compile, Pillow does its part instead."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("shmloader/imaging/csrc")


def extension(name: str, files: list[str], libraries: list[str]) -> Extension:
    return Extension(
        f"shmloader.imaging.{name}",
        [str(SOURCES / f"{file}.c") for file in files],
        depends=sorted(map(str, SOURCES.glob("*.h"))),
        libraries=libraries,
        # A fused multiply-add rounds differently from Pillow's and torchvision's arithmetic.
        extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden"],
        optional=True,
    )


KERNELS = ["kernels_module", "render", "taps", "rows_plain", "rows_avx2", "unfilter"]

setup(
    ext_modules=[
        extension("_kernels", KERNELS, ["m"]),
        extension("_jpeg", ["jpeg_module", "jpeg_scan", "huffman"], ["jpeg"]),
    ]
)
