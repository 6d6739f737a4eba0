#include "gpu/jit/recipe.h"

#include "gpu/jit/compiler.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Found once: each source's hash, and which sources its #include lines name. */
static pthread_once_t scanned = PTHREAD_ONCE_INIT;
static int source_count;
static rapt_digest digests[RAPT_MAX_SOURCES];
static bool includes[RAPT_MAX_SOURCES][RAPT_MAX_SOURCES];

static int source_named(const char *name, size_t length) {
    for (int i = 0; i < source_count; i++) {
        const char *known = rapt_embedded_sources[i].name;
        if (strncmp(known, name, length) == 0 && !known[length]) return i;
    }
    return -1;
}

/* Conditions are not read, so this may find too many. The compiler sees only what is found, so a
 * key cannot miss a file that the binary depends on. */
static void scan_sources(void) {
    while (rapt_embedded_sources[source_count].name) source_count++;
    for (int i = 0; i < source_count; i++) {
        const rapt_embedded *source = &rapt_embedded_sources[i];
        rapt_digest_add_text(&digests[i], source->name);
        rapt_digest_add_text(&digests[i], source->start);
        for (const char *at = source->start; (at = strstr(at, "#include"));) {
            at += strcspn(at, "\"<\n");
            if (*at != '"' && *at != '<') continue;
            at++;
            int included = source_named(at, strcspn(at, "\">\n"));
            if (included >= 0) includes[i][included] = true;
        }
    }
}

rapt_digest rapt_sources_digest(void) {
    pthread_once(&scanned, scan_sources);
    return rapt_digest_of(digests, source_count * sizeof *digests);
}

static void add_source(rapt_recipe *recipe, int source, bool added[RAPT_MAX_SOURCES]) {
    added[source] = true;
    recipe->sources[recipe->source_count++] = &rapt_embedded_sources[source];
    rapt_digest_add(&recipe->key, &digests[source], sizeof *digests);
    for (int i = 0; i < source_count; i++) {
        if (includes[source][i] && !added[i]) add_source(recipe, i, added);
    }
}

static char *next_option(rapt_recipe *recipe) {
    return recipe->options[recipe->option_count++];
}

static bool switched_on(const char *variable) {
    const char *value = rapt_variable(variable);
    return value && strcmp(value, "0") != 0;
}

static rapt_status add_options(const rapt_variant *variant, rapt_recipe *recipe) {
    const rapt_compiler *compiler = rapt_compiler_of(recipe->device);
    for (const char *const *option = compiler->options; *option; option++) {
        snprintf(next_option(recipe), RAPT_OPTION_BYTES, "%s", *option);
    }
    if (switched_on("RAPT_TRAP_STUCK")) strcpy(next_option(recipe), "-DTRAP_STUCK=1");
    if (switched_on("RAPT_LINE_INFO")) strcpy(next_option(recipe), compiler->line_option);
    for (int i = 0; i < variant->define_count; i++) {
        if (snprintf(next_option(recipe), RAPT_OPTION_BYTES, "-D%s=%d", variant->defines[i].name,
                     variant->defines[i].value) >= RAPT_OPTION_BYTES) {
            return rapt_fail(RAPT_COMPILE_ERROR, "%s defines %s, whose name is too long",
                             recipe->name, variant->defines[i].name);
        }
    }
    for (int i = 0; i < recipe->option_count; i++) {
        rapt_digest_add_text(&recipe->key, recipe->options[i]);
    }
    return RAPT_OK;
}

rapt_status rapt_recipe_make(const rapt_variant *variant, rapt_device device, const char *arch,
                             rapt_recipe *recipe) {
    pthread_once(&scanned, scan_sources);
    int source = variant->source ? source_named(variant->source, strlen(variant->source)) : -1;
    if (source < 0) {
        return rapt_fail(RAPT_COMPILE_ERROR, "the source of the kernel %s is not in this build",
                         variant->name);
    }
    if (variant->define_count > RAPT_MAX_DEFINES) {
        return rapt_fail(RAPT_COMPILE_ERROR, "%s has %d defines, but the limit is %d",
                         variant->name, variant->define_count, RAPT_MAX_DEFINES);
    }
    if (variant->name_length >= RAPT_NAME_BYTES) {
        return rapt_fail(RAPT_COMPILE_ERROR, "%s has a name of %d bytes, but the limit is %d",
                         variant->name, variant->name_length, RAPT_NAME_BYTES - 1);
    }
    memset(recipe, 0, sizeof *recipe);
    recipe->device = device;
    snprintf(recipe->name, sizeof recipe->name, "%s", variant->name);
    snprintf(recipe->arch, sizeof recipe->arch, "%s%s", arch, variant->suffix);
    rapt_digest_add_text(&recipe->key, recipe->arch);
    add_source(recipe, source, (bool[RAPT_MAX_SOURCES]){0});
    recipe->generated = variant->generated;
    if (recipe->generated) rapt_digest_add_text(&recipe->key, recipe->generated);
    return add_options(variant, recipe);
}
