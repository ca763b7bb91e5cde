from array import array

from .files import EncodedPaths

def read_many(
    folder: str,
    paths: EncodedPaths,
    indices: array[int],
    buffer: memoryview,
    limit: int,
    lengths: array[int],
    /,
) -> int: ...
