/* Cuts a function's text into tokens, and says where a fault in it lies. */
#ifndef RAPT_CORE_FUNCTION_TOKENS_H
#define RAPT_CORE_FUNCTION_TOKENS_H

#include "core/error.h"

#include <stdbool.h>

#define RAPT_MAX_TEXT_BYTES 65536
#define RAPT_MAX_NAME_BYTES 63

typedef enum rapt_token_kind {
    RAPT_TOKEN_END,
    RAPT_TOKEN_NAME,
    RAPT_TOKEN_INT,
    RAPT_TOKEN_FLOAT,
    RAPT_TOKEN_SIGN,
} rapt_token_kind;

typedef struct rapt_token {
    rapt_token_kind kind;
    const char *start;
    int length;
    int32_t integer;
    float real;
} rapt_token;

/* After the first fault, every token is the end. */
typedef struct rapt_reader {
    const char *field, *text;
    rapt_token token; /* the next one */
    int tokens_read;  /* a loop's count again on each pass */
    bool failed;
} rapt_reader;

rapt_reader rapt_reader_of(const char *field, const char *text);
void rapt_reader_advance(rapt_reader *r);
bool rapt_token_is(rapt_token token, const char *spelling);
/* The length of the name that starts the text. */
int rapt_name_length(const char *text);
void rapt_reader_fail(rapt_reader *r, rapt_token where, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#endif
