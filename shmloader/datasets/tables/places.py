"""The array `places`, which says for each row of a table where its image is."""

# The columns of `places`. In a row group, START is the row's number there, and SIZE is a guess.
FILE, GROUP, START, SIZE = range(4)
# The values of GROUP for an image that is in no row group of `RowGroups`.
IN_FILE, IN_COPY, AT_PATH, NO_IMAGE, NO_LABEL = range(-1, -6, -1)
