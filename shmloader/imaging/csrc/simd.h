/* Vector code is compiled per function and chosen at run time, so one build runs on every CPU. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

/* Which kernels to run. SIMD_VECTOR is AVX2 or NEON. Every level gives the same pixels. */
enum simd { SIMD_PLAIN, SIMD_VECTOR };

#ifdef __x86_64__
#include <immintrin.h>

#define BUILD_AVX2 1
#define AVX2 __attribute__((target("avx2,bmi,bmi2")))

static inline enum simd best_simd(void) {
    bool has_bmi = __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
    return has_bmi && __builtin_cpu_supports("avx2") ? SIMD_VECTOR : SIMD_PLAIN;
}

AVX2 INLINE __m256i load_halves(const uint8_t *low, const uint8_t *high) {
    __m256i first = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)low));
    return _mm256_inserti128_si256(first, _mm_loadu_si128((const __m128i *)high), 1);
}

AVX2 INLINE __m256i clamp_to_bytes(__m256i a, __m256i b, __m256i c, __m256i d) {
    return _mm256_packus_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
}

/* Eight RGB pixels, reading only their 24 bytes: four start at byte 0 of the low half, and four
   at byte 4 of the high half. */
AVX2 INLINE __m256i load_eight_rgb(const uint8_t *pixels) { return load_halves(pixels, pixels + 8); }

/* In each half, four RGBX pixels become 12 bytes of RGB. */
AVX2 INLINE __m256i drop_fourth_bytes(__m256i pixels) {
    __m128i order = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    return _mm256_shuffle_epi8(pixels, _mm256_broadcastsi128_si256(order));
}
#elif defined(__AARCH64EL__) && defined(__ARM_NEON)
#include <arm_neon.h>

#define BUILD_NEON 1

static inline enum simd best_simd(void) { return SIMD_VECTOR; } /* every such CPU has NEON */
#else
static inline enum simd best_simd(void) { return SIMD_PLAIN; }
#endif

static inline enum simd usable_simd(unsigned wanted) { return wanted < best_simd() ? wanted : best_simd(); }
