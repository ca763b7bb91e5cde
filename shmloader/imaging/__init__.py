"""From a file's bytes and a plan to pixels, through Pillow or the native kernels."""
