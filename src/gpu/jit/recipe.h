/* A recipe: all that a compiler is given to build one variant for one architecture. */
#ifndef RAPT_GPU_RECIPE_H
#define RAPT_GPU_RECIPE_H

#include "gpu/base/digest.h"
#include "gpu/base/embedded.h"
#include "gpu/base/runtime.h"

#define RAPT_MAX_OPTIONS (RAPT_MAX_DEFINES + 16)
#define RAPT_OPTION_BYTES 64
#define RAPT_GENERATED_NAME "rules/generated.h"

typedef struct rapt_recipe {
    rapt_device device;
    char name[RAPT_NAME_BYTES];
    char arch[24];   /* as the compiler names it, such as "sm_90a" */
    rapt_digest key; /* of the architecture, the options and the sources */
    int option_count, source_count;
    char options[RAPT_MAX_OPTIONS][RAPT_OPTION_BYTES];
    const rapt_embedded *sources[RAPT_MAX_SOURCES]; /* the variant's own, then what it includes */
    const char *generated; /* the variant's, or null: the text of RAPT_GENERATED_NAME */
} rapt_recipe;

rapt_status rapt_recipe_make(const rapt_variant *variant, rapt_device device, const char *arch,
                             rapt_recipe *recipe);

/* Of every embedded source. */
rapt_digest rapt_sources_digest(void);

#endif
