#include "gpu/base/digest.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Every step can be undone, so a change within one word always changes the digest. */
static rapt_digest absorb(rapt_digest d, uint64_t word) {
    d.low = (d.low ^ word) * UINT64_C(0x9e3779b97f4a7c15);
    d.low ^= d.low >> 32;
    d.high = (d.high + d.low + 1) * UINT64_C(0xbf58476d1ce4e5b9);
    d.high ^= d.high >> 29;
    d.low += d.high;
    return d;
}

void rapt_digest_add(rapt_digest *digest, const void *data, size_t size) {
    const char *bytes = data;
    rapt_digest d = absorb(*digest, size);
    uint64_t word;
    for (; size >= sizeof word; size -= sizeof word, bytes += sizeof word) {
        memcpy(&word, bytes, sizeof word);
        d = absorb(d, word);
    }
    word = 0;
    if (size) memcpy(&word, bytes, size);
    *digest = absorb(absorb(d, word), 0);
}

void rapt_digest_add_text(rapt_digest *digest, const char *text) {
    rapt_digest_add(digest, text, strlen(text));
}

rapt_digest rapt_digest_of(const void *data, size_t size) {
    rapt_digest digest = {0};
    rapt_digest_add(&digest, data, size);
    return digest;
}

int rapt_digest_compare(rapt_digest a, rapt_digest b) {
    if (a.high != b.high) return a.high < b.high ? -1 : 1;
    return (a.low > b.low) - (a.low < b.low);
}

void rapt_digest_format(rapt_digest digest, char text[RAPT_DIGEST_DIGITS + 1]) {
    snprintf(text, RAPT_DIGEST_DIGITS + 1, "%016" PRIx64 "%016" PRIx64, digest.high, digest.low);
}
