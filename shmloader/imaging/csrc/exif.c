#include "exif.h"

#include <string.h>

enum { APP1 = 0xE1, START_OF_SCAN = 0xDA };
enum { ORIENTATION = 0x112, X_RESOLUTION = 0x11A, SHORT = 3, RATIONAL = 5, ENTRY_BYTES = 12 };

static uint32_t number(const uint8_t *at, int bytes, bool big_endian) {
    uint32_t value = 0;
    for (int n = 0; n < bytes; n++) value = value << 8 | at[big_endian ? n : bytes - 1 - n];
    return value;
}

/* Looks through the first directory of an EXIF segment. */
static bool exif_may_turn(const uint8_t *tiff, size_t length) {
    if (length < 8) return true;
    bool big = !memcmp(tiff, "MM\0*", 4);
    size_t start = number(tiff + 4, 4, big);
    if ((!big && memcmp(tiff, "II*\0", 4)) || start > length - 2) return true;
    size_t count = number(tiff + start, 2, big);
    if (count * ENTRY_BYTES > length - start - 2) return true;
    for (const uint8_t *entry = tiff + start + 2; count--; entry += ENTRY_BYTES) {
        uint32_t tag = number(entry, 2, big), type = number(entry + 2, 2, big);
        bool is_one = number(entry + 4, 4, big) == 1;
        if (tag == ORIENTATION && !(type == SHORT && is_one && number(entry + 8, 2, big) <= 1)) return true;
        /* Pillow reads this when it opens the file, and may refuse a file with a strange one. */
        if (tag == X_RESOLUTION && !(type == RATIONAL && is_one)) return true;
    }
    return false;
}

/* Pillow takes the digit after `tiff:Orientation="` or `tiff:Orientation>`. */
static bool xmp_may_turn(const uint8_t *at, const uint8_t *end) {
    static const char NAME[] = ":Orientation";
    size_t length = sizeof NAME - 1;
    while ((at = memchr(at, ':', end - at)) && (size_t)(end - at) >= length + 2) {
        if (!memcmp(at, NAME, length)) {
            const uint8_t *digit = at + length + (at[length] == '=' ? 2 : 1);
            if (digit < end && *digit >= '2' && *digit <= '9') return true;
        }
        at++;
    }
    return false;
}

bool may_be_turned(struct bytes file) {
    const uint8_t *end = file.start + file.length;
    int exif_segments = 0;
    for (const uint8_t *at = file.start + 2; end - at >= 4 && at[0] == 0xFF;) {
        if (at[1] == START_OF_SCAN) return false;
        size_t length = number(at + 2, 2, true);
        bool has_length = at[1] >= 0xC0 && at[1] < 0xFF && (at[1] < 0xD0 || at[1] > START_OF_SCAN);
        if (!has_length || length < 2 || length > (size_t)(end - at - 2)) break;
        const uint8_t *body = at + 4, *next = at + 2 + length;
        if (at[1] == APP1) {
            bool is_exif = next - body >= 6 && !memcmp(body, "Exif\0", 6);
            if (is_exif && (exif_segments++ || exif_may_turn(body + 6, next - body - 6))) break;
            if (!is_exif && xmp_may_turn(body, next)) break;
        }
        at = next;
    }
    return true;
}
