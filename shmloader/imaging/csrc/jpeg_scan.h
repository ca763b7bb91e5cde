/* Stands in for libjpeg's Huffman stage, which is most of the cost of decoding a region. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

#include <jpeglib.h>

/* Call between jpeg_crop_scanline and the first row, with the pixels that will be read. If the
   file is not a plain single scan, this changes nothing. Damage goes to the error handler. */
void take_over_scan(j_decompress_ptr info, int left, int top, int right, bool avx2);
