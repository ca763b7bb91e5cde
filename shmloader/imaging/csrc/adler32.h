/* The checksum of a zlib stream (RFC 1950). */
#pragma once

#include "simd.h"

/* The checksum of no bytes is 1. */
uint32_t update_adler32(uint32_t checksum, const uint8_t *bytes, size_t size, enum simd simd);
