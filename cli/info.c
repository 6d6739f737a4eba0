/* `rapt info`: what Rapt finds on this machine. */
#include "cases/device.h"
#include "commands.h"
#include "gpu/jit/cache.h"
#include "gpu/jit/packs.h"
#include "tune/tune.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static void print_device(rapt_device kind, int32_t index) {
    rapt_device_info info = {.struct_size = sizeof info};
    printf("%s:%d  ", device_kinds[kind], index);
    if (rapt_device_describe(kind, index, &info)) {
        puts(rapt_last_error());
        return;
    }
    printf("%s (%s), %" PRId64 " %s, %.1f GiB\n", info.name, info.arch, info.processors,
           kind == RAPT_CPU ? "threads" : "multiprocessors", (double)info.memory_bytes / (1 << 30));
    printf("  kernels: %s\n", info.families);
    if (strstr(info.families, PROVEN_FAMILY)) {
        puts("  The " PROVEN_FAMILY
             " kernels run only where a tuning file asks for them. To check them on\n"
             "  this card and write one: " PROVING_COMMAND);
    }
}

static void print_compiler(rapt_device kind) {
    const char *version, *path;
    printf("%s compiler: ", device_kinds[kind]);
    if (rapt_compiler_of(kind)->find(&version, &path)) {
        puts(rapt_last_error());
    } else {
        printf("%s (%s)\n", version, path);
    }
}

static rapt_status print_cache(void) {
    rapt_cache cache;
    int64_t entries = 0, bytes = 0;
    RAPT_TRY(rapt_cache_open(&cache, false));
    if (cache.folder < 0) {
        printf("cache: %s%s%s\n", cache.path, *cache.path ? ": " : "", cache.absence);
    } else {
        rapt_cache_measure(&cache, &entries, &bytes);
        printf("cache: %s, %" PRId64 " kernels, %.1f of %.0f MiB\n", cache.path, entries,
               (double)bytes / (1 << 20), (double)cache.limit_bytes / (1 << 20));
    }
    rapt_cache_close(&cache);
    return RAPT_OK;
}

static void print_pack(void *data, const char *name, const rapt_pack *pack) {
    char remark[RAPT_REMARK_BYTES];
    *(bool *)data = true;
    printf("pack: %s\n", name);
    if (rapt_pack_is_stale(pack, name, remark)) printf("  %s\n", remark);
}

static rapt_status print_packs(void) {
    bool any = false;
    RAPT_TRY(rapt_packs_prepare());
    rapt_packs_visit(print_pack, &any);
    if (!any) puts("packs: none");
    return RAPT_OK;
}

static rapt_status print_tuning(void) {
    const char *path = getenv("RAPT_TUNING");
    rapt_tuning_table built_in = {0}, own = {0};
    rapt_status status = rapt_tuning_read_built_in(&built_in);
    if (!status && path && *path) status = tuning_read_checked(path, &own);
    if (!status) printf("tuning: %zu built-in entries", built_in.count);
    if (!status && path && *path) printf(", %zu from %s", own.count, path);
    if (!status) putchar('\n');
    rapt_tuning_free(&built_in);
    rapt_tuning_free(&own);
    return status;
}

int info_command(int argc, char **argv) {
    if (argc > 1 && !strcmp(argv[1], "--features")) return features_command(argc - 1, argv + 1);
    if (argc > 1) {
        bool asked = !strcmp(argv[1], "--help") || !strcmp(argv[1], "-h");
        fputs(
            "usage: rapt info [--features TARGET...]\n\n"
            "Lists the devices, their kernels, the compiler and the cache. With --features, it "
            "lists\n"
            "the options that each kernel family takes on targets such as cpu, sm_90 or gfx942.\n",
            asked ? stdout : stderr);
        return asked ? EXIT_SUCCESS : EXIT_USAGE;
    }
    printf("Rapt %s\n", rapt_version());
    for (rapt_device kind = RAPT_CPU; kind <= RAPT_HIP; kind++) {
        int32_t count = 0;
        rapt_status status = rapt_device_count(kind, &count);
        if (!count)
            printf("%s: %s\n", device_kinds[kind], status ? rapt_last_error() : "no device");
        for (int32_t index = 0; index < count; index++) print_device(kind, index);
    }
    print_compiler(RAPT_CUDA);
    print_compiler(RAPT_HIP);
    rapt_status (*const parts[])(void) = {print_cache, print_packs, print_tuning};
    int status = EXIT_SUCCESS;
    for (int i = 0; i < LENGTH_OF(parts); i++) {
        if (!parts[i]()) continue;
        fflush(stdout);
        fprintf(stderr, "rapt info: %s\n", rapt_last_error());
        status = EXIT_FAILURE;
    }
    return status;
}
