/* `rapt info --features`: a line for each target, family and pass, with the options it takes. */
#include "commands.h"
#include "gpu/base/architectures.h"
#include "gpu/selection.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void print_list(const char *target, const char *family, const char *pass,
                       rapt_features features) {
    char words[1024] = "";
    rapt_feature_words(features, " ", words, sizeof words);
    if (features) printf("%s\t%s\t%s\t%s\n", target, family, pass, words);
}

static rapt_status print_target(const char *name, rapt_pass pass) {
    const char *pass_name = (const char *[]){"fwd", "bwd", "fwd-tangent", "bwd-tangent"}[pass];
    if (!strcmp(name, "cpu")) {
        print_list(name, name, pass_name, rapt_cpu_takes(pass));
        return RAPT_OK;
    }
    rapt_build build;
    RAPT_TRY(rapt_build_parse(name, &build));
    for (const rapt_family *const *family = rapt_families; *family; family++) {
        print_list(build.arch, (*family)->name, pass_name,
                   rapt_family_features(*family, &build.target, pass));
    }
    return RAPT_OK;
}

int features_command(int argc, char **argv) {
    print_list("any", "any", "any", ~(rapt_features)0);
    for (int i = 1; i < argc; i++) {
        for (rapt_pass pass = RAPT_FORWARD; pass <= RAPT_BACKWARD_TANGENT; pass++) {
            if (print_target(argv[i], pass) == RAPT_OK) continue;
            fprintf(stderr, "rapt info: %s\n", rapt_last_error());
            return EXIT_USAGE;
        }
    }
    return EXIT_SUCCESS;
}
