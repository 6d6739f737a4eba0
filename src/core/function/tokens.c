#include "core/function/tokens.h"

#include <locale.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_TOKENS 100000
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"
#define DIGITS "0123456789"

void rapt_reader_fail(rapt_reader *r, rapt_token where, const char *format, ...) {
    if (r->failed) return;
    int line = 1, column = 1;
    for (const char *at = r->text; at < where.start; at++) {
        line += *at == '\n';
        column = *at == '\n' ? 1 : column + 1;
    }
    char fault[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault, sizeof fault, format, arguments);
    va_end(arguments);
    rapt_fail(RAPT_INVALID_ARGUMENT, "%s, line %d, column %d: %s", r->field, line, column, fault);
    r->failed = true;
    r->token = (rapt_token){.kind = RAPT_TOKEN_END, .start = where.start};
}

static bool is_one_of(char c, const char *set) {
    return c && strchr(set, c);
}

int rapt_name_length(const char *text) {
    return is_one_of(*text, LETTERS) ? (int)strspn(text, LETTERS DIGITS) : 0;
}

/* Stops at a comment that never ends. */
static const char *after_space(const char *at) {
    for (;;) {
        at += strspn(at, " \t\r\n");
        const char *end = at[0] == '/' && at[1] == '*' ? strstr(at + 2, "*/") : NULL;
        if (end) {
            at = end + 2;
        } else if (at[0] == '/' && at[1] == '/') {
            at += strcspn(at, "\n");
        } else {
            return at;
        }
    }
}

static void read_number(rapt_reader *r, rapt_token *t) {
    char *end;
    bool hex = t->start[0] == '0' && is_one_of(t->start[1], "xX");
    unsigned long long whole = strtoull(t->start, &end, hex ? 16 : 10);
    t->kind = is_one_of(*end, hex ? ".pP" : ".eE") ? RAPT_TOKEN_FLOAT : RAPT_TOKEN_INT;
    t->integer = (int32_t)whole;
    if (t->kind == RAPT_TOKEN_FLOAT) {
        locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
        t->real = strtof_l(t->start, &end, plain);
        freelocale(plain);
        end += is_one_of(*end, "fF");
        if (isinf(t->real)) rapt_reader_fail(r, *t, "this number is too large for a float");
    } else if (whole > (hex ? UINT32_MAX : INT32_MAX)) {
        rapt_reader_fail(r, *t, "this number is too large for an int, which has 32 bits");
    } else if (!hex && t->start[0] == '0' && end > t->start + 1) {
        rapt_reader_fail(r, *t, "an int cannot start with 0, which C would read as octal");
    }
    if (is_one_of(*end, LETTERS DIGITS ".")) rapt_reader_fail(r, *t, "this is not a number");
    t->length = (int)(end - t->start);
}

static int sign_length(const char *at) {
    static const char *const longer[] = {
        "<<=", ">>=", "<<", ">>", "<=", ">=", "==", "!=", "&&", "||", "++",
        "--",  "+=",  "-=", "*=", "/=", "%=", "&=", "|=", "^=", NULL};
    for (const char *const *sign = longer; *sign; sign++) {
        if (!strncmp(at, *sign, strlen(*sign))) return (int)strlen(*sign);
    }
    return is_one_of(*at, "+-*/%&|^~!<>=?:;,()[]{}");
}

void rapt_reader_advance(rapt_reader *r) {
    if (r->failed) return;
    const char *at = after_space(r->token.start + r->token.length);
    rapt_token t = {.kind = RAPT_TOKEN_END, .start = at};
    if (++r->tokens_read > MOST_TOKENS) {
        rapt_reader_fail(r, t, "with its loops unrolled, the function has over %d tokens",
                         MOST_TOKENS);
    } else if (at[0] == '/' && at[1] == '*') {
        rapt_reader_fail(r, t, "this comment never ends");
    } else if ((t.length = rapt_name_length(at))) {
        t.kind = RAPT_TOKEN_NAME;
        if (t.length > RAPT_MAX_NAME_BYTES)
            rapt_reader_fail(r, t, "a name may have at most %d characters", RAPT_MAX_NAME_BYTES);
    } else if (is_one_of(at[*at == '.'], DIGITS)) {
        read_number(r, &t);
    } else if ((t.length = sign_length(at))) {
        t.kind = RAPT_TOKEN_SIGN;
    } else if (*at) {
        rapt_reader_fail(r, t, "the language has no use for the byte 0x%02x", (unsigned char)*at);
    }
    if (!r->failed) r->token = t;
}

rapt_reader rapt_reader_of(const char *field, const char *text) {
    rapt_reader r = {field, text, {.start = text}, 0, false};
    rapt_reader_advance(&r);
    return r;
}

bool rapt_token_is(rapt_token token, const char *spelling) {
    return token.length && !strncmp(token.start, spelling, (size_t)token.length) &&
           !spelling[token.length];
}
