/* `rapt compile` turns its command line and old packs into requests, and requests into kernels. */
#ifndef RAPT_CLI_COMPILE_H
#define RAPT_CLI_COMPILE_H

#include "cases/options.h"
#include "gpu/jit/pack_format.h"
#include "gpu/tuning/tuning.h"

/* How much a request wants beyond its own case. */
typedef enum request_scope {
    SCOPE_CASE,    /* nothing, but on a card with any number of multiprocessors */
    SCOPE_LENGTHS, /* every batch and length */
    SCOPE_TAKEN,   /* those of them that the family in its settings takes */
    SCOPE_KIND,  /* every batch and length, and every group of heads, band mask, layout and shape of
                    bias */
    SCOPE_GUESS, /* the same, but it is no error if the problem is refused */
    SCOPE_KERNEL, /* nothing, and that is no error either */
    SCOPE_COUNT
} request_scope;

/* One line of the list that a pack keeps of what it was compiled for. */
typedef struct request {
    const char *archs; /* as rapt_build names them, separated by commas */
    request_scope scope;
    const char *name;     /* of the case, for messages */
    const char *keys;     /* of the case, as in an `extra` column */
    const char *settings; /* as for --kernels */
} request;

typedef struct wanted_kernel {
    rapt_recipe recipe;
    rapt_digest identity; /* cheaper to find than the recipe's key */
    int shared_bytes;
    rapt_binary binary;
} wanted_kernel;

/* Starts zeroed, and holds each kernel once. */
typedef struct kernel_list {
    wanted_kernel *kernels;
    int64_t count, capacity;
    rapt_tuning_table tuning; /* the entries in force, whose classes a sweep must reach */
    bool passes_over;         /* a refused problem is no error, as the scope is SCOPE_TAKEN */
    int64_t taken, refused;   /* such problems, for the architecture in hand */
} kernel_list;

/* requests.c. The caller frees *text, which has a line for each request. */
rapt_status requests_of_options(const options *o, char **text);
void request_write(FILE *lines, const request *r);
/* Adds the requests' kernels. With `to_compile`, an architecture that the compiler does not know
 * gives way to its nearest relative. */
rapt_status want_requests(kernel_list *list, const char *text, bool to_compile);

/* old_names.c: requests for what a pack served, worked out from the names of its kernels. */
rapt_status requests_of_names(const rapt_pack *pack, FILE *lines);

/* variants.c. The table of the common cases, which the caller frees. */
char *common_cases(void);
/* Adds what plans of the request would choose for one build. */
rapt_status want_request(kernel_list *list, const rapt_build *build, const request *r);
rapt_status want_merge_and_store(kernel_list *list, const rapt_build *build);
void kernel_list_free(kernel_list *list);

#endif
