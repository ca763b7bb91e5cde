def mix(*words: int) -> int:
    """Do what `seeds.mix` does."""

def reseed(state: memoryview, mark: bytearray, seed: int, /) -> bool:
    """Seed a Mersenne Twister's 624 words and position with `[seed >> 32, seed & 0xFFFFFFFF]`.

    Returns whether the state had changed since the last call with this `mark` of 8 bytes.
    """
