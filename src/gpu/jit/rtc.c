#include "gpu/jit/rtc.h"

#include <stdlib.h>

static unsigned run_compiler(const rapt_rtc *rtc, rapt_rtc_program *program, rapt_rtc_options own,
                             const rapt_recipe *recipe) {
    enum { MOST_OWN = sizeof own.at / sizeof *own.at };
    const char *options[MOST_OWN + RAPT_MAX_OPTIONS];
    int count = 0;
    for (int i = 0; i < MOST_OWN; i++) {
        if (own.at[i]) options[count++] = own.at[i];
    }
    for (int i = 0; i < recipe->option_count; i++) options[count++] = recipe->options[i];
    return rtc->compile(program, count, options);
}

static unsigned read_report(const rapt_rtc *rtc, rapt_rtc_program *program, rapt_binary *binary) {
    size_t size;
    unsigned result = rtc->report_size(program, &size);
    if (result) return result;
    binary->report = calloc(size + 1, 1);
    if (!binary->report) return NVRTC_ERROR_OUT_OF_MEMORY;
    return rtc->report(program, binary->report);
}

static unsigned read_code(const rapt_rtc *rtc, rapt_rtc_program *program, rapt_binary *binary) {
    unsigned result = rtc->code_size(program, &binary->size);
    if (result) return result;
    binary->code = malloc(binary->size);
    if (!binary->code) return NVRTC_ERROR_OUT_OF_MEMORY;
    return rtc->code(program, binary->code);
}

rapt_status rapt_rtc_compile(const rapt_rtc *rtc, rapt_rtc_options own, const rapt_recipe *recipe,
                             rapt_binary *binary) {
    const char *texts[RAPT_MAX_SOURCES + 1] = {0}, *names[RAPT_MAX_SOURCES + 1] = {0};
    for (int i = 0; i < recipe->source_count; i++) {
        texts[i] = recipe->sources[i]->start;
        names[i] = recipe->sources[i]->name;
    }
    texts[recipe->source_count] = recipe->generated;
    names[recipe->source_count] = RAPT_GENERATED_NAME;
    int headers = recipe->source_count - !recipe->generated;
    rapt_rtc_program *program;
    unsigned refused = 0;
    unsigned result = rtc->create(&program, texts[0], names[0], headers, texts + 1, names + 1);
    if (!result) {
        refused = run_compiler(rtc, program, own, recipe);
        result = read_report(rtc, program, binary);
        if (!result) result = refused ? refused : read_code(rtc, program, binary);
        rtc->destroy(&program);
    }
    if (!result) return RAPT_OK;
    if (result == NVRTC_ERROR_OUT_OF_MEMORY) {
        return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory to compile %s", recipe->name);
    }
    bool explained = refused && binary->report && binary->report[0];
    return rapt_compile_failure(recipe, explained ? binary->report : rtc->error_text(result));
}
