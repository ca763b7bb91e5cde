"""The cache: two stores of bytes, one record of pixels, and the keys that find a record."""
