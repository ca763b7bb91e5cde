"""ImageTable: images in Parquet files, Arrow files and tables in memory.

`columns`, `parquet`, `listing` and `joining` import pyarrow. The others import those only when they
need them, so that a worker which reads images straight from a file never loads it.
"""
