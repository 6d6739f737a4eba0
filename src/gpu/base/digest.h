/* A 128-bit hash that names kernels and finds damage in files. It does not resist forgery. */
#ifndef RAPT_GPU_DIGEST_H
#define RAPT_GPU_DIGEST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct rapt_digest {
    uint64_t high, low;
} rapt_digest;

#define RAPT_DIGEST_DIGITS 32

/* Each piece is hashed with its length, so "ab" then "c" differs from "a" then "bc". */
void rapt_digest_add(rapt_digest *digest, const void *data, size_t size);
void rapt_digest_add_text(rapt_digest *digest, const char *text);
rapt_digest rapt_digest_of(const void *data, size_t size);

/* Negative, zero or positive, as strcmp is. */
int rapt_digest_compare(rapt_digest a, rapt_digest b);
void rapt_digest_format(rapt_digest digest, char text[RAPT_DIGEST_DIGITS + 1]);

#endif
