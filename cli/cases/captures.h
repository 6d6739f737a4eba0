/* A case's functions, and the made-up tensors and numbers that they capture. */
#ifndef RAPT_CLI_CAPTURES_H
#define RAPT_CLI_CAPTURES_H

#include "cases/case.h"

/* The key `captured`, as in table:bf16:16x4095:grad/docs:i32:4k/width=128. It has no addresses. */
typedef struct case_captures {
    char text[1024], names[1024];
    rapt_captured tensors[RAPT_MAX_CAPTURED];
    rapt_tensor gradients[RAPT_MAX_CAPTURED];
    rapt_number numbers[RAPT_MAX_NUMBERS];
    int tensor_count, number_count;
    bool learns; /* some gradient is wanted */
} case_captures;

/* A function's text may hold any byte as \xHH, and is printed so wherever a table would cut it. */
rapt_status case_read_function(case_list *owner, const char *value, number_list *text);
void case_print_function(FILE *file, const char *text);
rapt_status case_read_captures(case_list *owner, const char *value, number_list *captures);

/* An empty set, if the case has none. */
const case_captures *captures_of(const attention_case *c);
void case_add_functions(const attention_case *c, rapt_pass pass, rapt_problem *p);

int64_t captured_elements(const rapt_captured *t);
int64_t captured_bytes(const rapt_captured *t);
/* Floats are normal, and bools mostly true. Ints rise from 0 to 7 along the last axis. */
double captured_value(const attention_case *c, int tensor, int64_t element);
void captured_fill(const attention_case *c, int tensor, void *data);

#endif
