#include "gpu/base/architectures.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KIB 1024
#define MIB (1024 * 1024)
#define OLDEST_SM 80

typedef struct architecture {
    rapt_target typical;
    const char *generic; /* AMD's name for code that its whole generation runs */
} architecture;

/* Within a generation, oldest first. Generic code is chosen as for the first that names it. */
static const architecture known[] = {
    {{RAPT_CUDA, "sm_80", 108, 163 * KIB, 32, 40 * MIB, false}, NULL},
    {{RAPT_CUDA, "sm_86", 82, 99 * KIB, 32, 6 * MIB, false}, NULL},
    {{RAPT_CUDA, "sm_87", 16, 163 * KIB, 32, 4 * MIB, false}, NULL},
    {{RAPT_CUDA, "sm_89", 128, 99 * KIB, 32, 72 * MIB, false}, NULL},
    {{RAPT_CUDA, "sm_90", 132, 227 * KIB, 32, 50 * MIB, false}, NULL},
    {{RAPT_CUDA, "sm_100", 148, 227 * KIB, 32, 126 * MIB, false}, NULL},
    {{RAPT_CUDA, "sm_103", 148, 227 * KIB, 32, 126 * MIB, false}, NULL},
    {{RAPT_CUDA, "sm_110", 20, 227 * KIB, 32, 32 * MIB, false}, NULL},
    {{RAPT_CUDA, "sm_120", 170, 99 * KIB, 32, 96 * MIB, false}, NULL},
    {{RAPT_CUDA, "sm_121", 48, 99 * KIB, 32, 24 * MIB, false}, NULL},
    {{RAPT_HIP, "gfx90a", 104, 64 * KIB, 64, 8 * MIB, false}, NULL},
    {{RAPT_HIP, "gfx942", 304, 64 * KIB, 64, 4 * MIB, false}, NULL},
    {{RAPT_HIP, "gfx950", 256, 160 * KIB, 64, 4 * MIB, false}, NULL},
    {{RAPT_HIP, "gfx1100", 48, 64 * KIB, 32, 6 * MIB, false}, "gfx11-generic"},
    {{RAPT_HIP, "gfx1101", 30, 64 * KIB, 32, 4 * MIB, false}, "gfx11-generic"},
    {{RAPT_HIP, "gfx1102", 16, 64 * KIB, 32, 2 * MIB, false}, "gfx11-generic"},
    {{RAPT_HIP, "gfx1103", 6, 64 * KIB, 32, 2 * MIB, false}, "gfx11-generic"},
    {{RAPT_HIP, "gfx1150", 8, 64 * KIB, 32, 2 * MIB, false}, "gfx11-generic"},
    {{RAPT_HIP, "gfx1151", 20, 64 * KIB, 32, 2 * MIB, false}, "gfx11-generic"},
    {{RAPT_HIP, "gfx1152", 4, 64 * KIB, 32, 1 * MIB, false}, "gfx11-generic"},
    {{RAPT_HIP, "gfx1153", 2, 64 * KIB, 32, 1 * MIB, false}, "gfx11-generic"},
    {{RAPT_HIP, "gfx1200", 16, 64 * KIB, 32, 4 * MIB, false}, "gfx12-generic"},
    {{RAPT_HIP, "gfx1201", 32, 64 * KIB, 32, 8 * MIB, false}, "gfx12-generic"},
};

#define KNOWN_END (known + sizeof known / sizeof *known)

static const architecture *named(const char *name) {
    for (const architecture *a = known; a < KNOWN_END; a++) {
        if (strcmp(a->typical.arch, name) == 0) return a;
        if (a->generic && strcmp(a->generic, name) == 0) return a;
    }
    return NULL;
}

int rapt_sm_number(const char *arch) {
    return (int)strtol(arch + strlen("sm_"), NULL, 10);
}

static int sm_number(const rapt_target *target) {
    return rapt_sm_number(target->arch);
}

/* NVIDIA code runs on later cards of the same major version, but neither from nor on the Tegra
 * chips among them. */
static bool runs_on(int built, int card) {
    bool tegra = built == 87 || card == 87 || card == 88 || card == 101;
    return built / 10 == card / 10 && built < card && !tegra;
}

/* AMD code that is built without features such as ":xnack-" runs with either setting. */
static void normalise(const char *name, char *plain, size_t size) {
    size_t used = 0;
    if (isdigit((unsigned char)name[0])) used = (size_t)snprintf(plain, size, "sm_");
    for (; *name && *name != ':' && used < size - 1; name++) {
        if (*name != '.') plain[used++] = (char)tolower((unsigned char)*name);
    }
    plain[used] = '\0';
    if (strcmp(plain, "sm_90a") == 0) plain[used - 1] = '\0';
}

rapt_status rapt_build_parse(const char *name, rapt_build *build) {
    memset(build, 0, sizeof *build);
    normalise(name, build->arch, sizeof build->arch);
    const architecture *found = named(build->arch);
    if (found) {
        build->target = found->typical;
        return RAPT_OK;
    }
    char names[512];
    size_t used = 0;
    for (const architecture *a = known; a < KNOWN_END; a++) {
        used += (size_t)snprintf(names + used, sizeof names - used, " %s", a->typical.arch);
        if (a->generic && named(a->generic) == a) {
            used += (size_t)snprintf(names + used, sizeof names - used, " %s", a->generic);
        }
    }
    return rapt_fail(RAPT_INVALID_ARGUMENT, "the architecture \"%.40s\" is not one of%s", name,
                     names);
}

/* A later NVIDIA card runs the portable kernels as they are. A later AMD generation may lay out
 * its matrix registers in another way, so only the known ones are taken. */
rapt_status rapt_target_check(const rapt_target *target) {
    if (target->device == RAPT_CUDA ? sm_number(target) >= OLDEST_SM : !!named(target->arch)) {
        return RAPT_OK;
    }
    return rapt_fail(RAPT_UNSUPPORTED, "the GPU is %s, but Rapt needs %s", target->arch,
                     target->device == RAPT_CUDA ? "sm_80 (Ampere) or later"
                                                 : "gfx90a, gfx942, gfx950, gfx11 or gfx12");
}

/* A relative's kernels are chosen under its name, but within this card's own limits. */
static rapt_build build_as(const rapt_target *card, const char *chosen_as, const char *arch) {
    rapt_build build = {.target = *card};
    build.target.is_relative = strcmp(card->arch, chosen_as) != 0;
    snprintf(build.target.arch, sizeof build.target.arch, "%s", chosen_as);
    snprintf(build.arch, sizeof build.arch, "%s", arch);
    return build;
}

bool rapt_needs_more_registers(const rapt_target *target) {
    return target->device == RAPT_CUDA && sm_number(target) >= 100;
}

bool rapt_has_wide_matrix(const rapt_target *target) {
    return strcmp(target->arch, "gfx950") == 0;
}

rapt_type rapt_matrix_fp8(const rapt_target *target) {
    if (strcmp(target->arch, "gfx942") == 0) return RAPT_E4M3_FNUZ;
    bool rdna4 = strncmp(target->arch, "gfx12", strlen("gfx12")) == 0;
    return rdna4 || rapt_has_wide_matrix(target) ? RAPT_E4M3 : RAPT_ABSENT;
}

int rapt_builds_for(const rapt_target *card, rapt_build builds[RAPT_MAX_BUILDS]) {
    int count = 0;
    builds[count++] = build_as(card, card->arch, card->arch);
    if (card->device == RAPT_HIP) {
        const architecture *own = named(card->arch);
        if (own && own->generic) {
            builds[count++] = build_as(card, named(own->generic)->typical.arch, own->generic);
        }
        return count;
    }
    for (const architecture *a = KNOWN_END; a-- > known;) {
        const rapt_target *other = &a->typical;
        if (other->device == RAPT_CUDA && runs_on(sm_number(other), sm_number(card))) {
            builds[count++] = build_as(card, other->arch, other->arch);
        }
    }
    return count;
}
