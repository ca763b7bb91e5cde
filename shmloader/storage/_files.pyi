from array import array

def read_many(
    paths: tuple[str, ...], buffers: tuple[memoryview, ...], limit: int, lengths: array[int], /
) -> int: ...
