/* The files that cmake/embed.cmake builds into the library. */
#ifndef RAPT_GPU_EMBEDDED_H
#define RAPT_GPU_EMBEDDED_H

typedef struct rapt_embedded {
    const char *name;
    const char *start, *end; /* *end is zero */
} rapt_embedded;

/* The build fails if there are more. */
#define RAPT_MAX_SOURCES 320

/* Each table ends with a null name. A source is named as an #include line names it. */
extern const rapt_embedded rapt_embedded_sources[], rapt_embedded_tuning[], rapt_embedded_packs[];

/* NOLINTBEGIN(bugprone-macro-parentheses): the argument is declared. */
#define RAPT_EMBED(symbol, path)                                                                   \
    __asm__(".pushsection .rodata\n.balign 64\n" #symbol ":\n.incbin \"" path "\"\n" #symbol       \
            "_end:\n.byte 0\n.popsection");                                                        \
    __attribute__((visibility("hidden"))) extern const char symbol[], symbol##_end[]
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
