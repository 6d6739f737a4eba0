/* A variant is one kernel to compile: an embedded source, whose kernel is named `rapt_kernel`, and
 * its -D values. These calls build the values and the name together, so that they agree. */
#ifndef RAPT_GPU_VARIANT_H
#define RAPT_GPU_VARIANT_H

#include "rules/score.h"

#define RAPT_MAX_DEFINES 40
#define RAPT_NAME_BYTES 224

typedef struct rapt_variant {
    const char *source;         /* relative to src/, such as "gpu/side/device/fill.cu" */
    char suffix[2];             /* of the target: "a" for instructions that later cards lack */
    char name[RAPT_NAME_BYTES]; /* for people */
    const char *generated;      /* the text of rules/generated.h, if it has functions; the plan's */
    int problem_at;             /* with those, the offset of the problem in the kernel's argument */
    int threads, shared_bytes;  /* per block; the shared memory is dynamic */
    /* Either may count past its array. rapt_recipe_make then fails, so nothing is cut short. */
    int name_length, define_count;
    struct {
        const char *name; /* a string literal */
        int value;
    } defines[RAPT_MAX_DEFINES];
} rapt_variant;

/* Words that join the name later are set off as those of `name` are, by '_' or else by '-'. */
void rapt_variant_start(rapt_variant *v, const char *source, const char *name, int threads);

/* Add to the name alone: a text as it is, and a word if it is `wanted`. */
void rapt_name_text(rapt_variant *v, const char *format, ...) __attribute__((format(printf, 2, 3)));
void rapt_name_word(rapt_variant *v, const char *word, bool wanted);

/* Defines a value that follows from the name. */
void rapt_define(rapt_variant *v, const char *macro, int value);

/* These define a value and name it: a number after its tag, an option when it is on, and a type
 * after its label, which may be null, unless it is the `usual` one. */
void rapt_define_number(rapt_variant *v, const char *macro, const char *tag, int value);
void rapt_define_option(rapt_variant *v, const char *macro, const char *word, bool on);
void rapt_define_type(rapt_variant *v, const char *macro, const char *label, rapt_type type,
                      rapt_type usual);

/* Gives the kernel the problem's functions, if it has any: see rules/function.h. */
void rapt_define_functions(rapt_variant *v, const rapt_problem *problem, size_t problem_at);

/* Defines and names those, and what rules/hook.h asks of every kernel that makes scores. */
void rapt_define_steps(rapt_variant *v, const rapt_problem *problem, size_t problem_at);

#endif
