#include "cases/support.h"
#include "commands.h"

#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} commands[] = {
    {"info", info_command, "list the devices, their kernels, the compiler and the cache"},
    {"check", check_command, "compare results on this machine with float64"},
    {"bench", bench_command, "time any shape, or a file of them"},
    {"tune", tune_command, "search for the fastest GPU kernel settings"},
    {"compile", compile_command, "build a pack of GPU kernels ahead of time"},
};

static void print_usage(FILE *file) {
    fputs("usage: rapt COMMAND [--help]\n\n", file);
    for (int i = 0; i < LENGTH_OF(commands); i++) {
        fprintf(file, "  %-8s %s\n", commands[i].name, commands[i].summary);
    }
}

static int dispatch(int argc, char **argv) {
    const char *word = argc > 1 ? argv[1] : "";
    for (int i = 0; i < LENGTH_OF(commands); i++) {
        if (!strcmp(word, commands[i].name)) return commands[i].run(argc - 1, argv + 1);
    }
    if (!strcmp(word, "--version")) {
        printf("rapt %s\n", rapt_version());
        return EXIT_SUCCESS;
    }
    bool asked = !strcmp(word, "--help") || !strcmp(word, "-h") || !strcmp(word, "help");
    if (!asked && *word) fprintf(stderr, "rapt: \"%s\" is not a command\n", word);
    print_usage(asked ? stdout : stderr);
    return asked ? EXIT_SUCCESS : EXIT_USAGE;
}

int main(int argc, char **argv) {
    int status = dispatch(argc, argv);
    if (!fflush(stdout) && !ferror(stdout)) return status;
    fputs("rapt: the output could not be written\n", stderr);
    return EXIT_FAILURE;
}
