/* Tells most upright JPEGs from those whose metadata Pillow has to read. */
#pragma once

#include "jpeg_decode.h"

/* False only if Pillow is sure to find no orientation other than upright. */
bool may_be_turned(struct bytes file);
