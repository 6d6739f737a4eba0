/* Fills a struct of function pointers from a library opened with dlopen.
 *
 * A list of functions is a macro that applies its argument to (result, name, parameters). */
#ifndef RAPT_GPU_SYMBOLS_H
#define RAPT_GPU_SYMBOLS_H

#include <dlfcn.h>
#include <string.h>

/* NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are parts of a declaration. */
#define RAPT_FUNCTION_POINTER(result, name, parameters) result(*name) parameters;

/* Needs `library`, a pointer `api` to the struct, and `missing`, which gets a name not found. */
#define RAPT_FIND_FUNCTION(result, name, parameters)                                               \
    rapt_find_symbol(library, #name, &api->name, &missing);

static inline void rapt_find_symbol(void *library, const char *name, void *pointer,
                                    const char **missing) {
    void *address = dlsym(library, name);
    memcpy(pointer, &address, sizeof address);
    if (!address) *missing = name;
}

#endif
