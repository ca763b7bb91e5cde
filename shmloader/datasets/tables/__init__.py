"""ImageTable: images in Parquet files, Arrow files and tables in memory.

`columns`, `parquet`, `listing` and `joining` import pyarrow. The others import those only when they
need them, so that a worker which reads images straight from a file never loads it.
"""

# The columns of an array `places`, which says for each row of a table where its image is.
# In a row group, START is the row's number there, and SIZE is a guess.
FILE, GROUP, START, SIZE = range(4)
# The values of GROUP for an image that is in no row group that has to be unpacked.
IN_FILE, IN_COPY, AT_PATH, NO_IMAGE, NO_LABEL = range(-1, -6, -1)
