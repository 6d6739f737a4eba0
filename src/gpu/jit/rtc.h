/* Compiles through NVRTC's interface, which hiprtc copies under other names. */
#ifndef RAPT_GPU_RTC_H
#define RAPT_GPU_RTC_H

#include "gpu/driver/cuda_api.h"
#include "gpu/jit/compiler.h"

typedef struct _nvrtcProgram rapt_rtc_program;

typedef struct rapt_rtc {
    const char *(*error_text)(unsigned result);
    unsigned (*create)(rapt_rtc_program **program, const char *text, const char *name, int headers,
                       const char *const *header_texts, const char *const *header_names);
    unsigned (*destroy)(rapt_rtc_program **program);
    unsigned (*compile)(rapt_rtc_program *program, int count, const char *const *options);
    unsigned (*report_size)(rapt_rtc_program *program, size_t *size);
    unsigned (*report)(rapt_rtc_program *program, char *text);
    unsigned (*code_size)(rapt_rtc_program *program, size_t *size);
    unsigned (*code)(rapt_rtc_program *program, char *bytes);
} rapt_rtc;

/* The compiler's own options, which come before the recipe's. Those left over are null. */
typedef struct rapt_rtc_options {
    const char *at[4];
} rapt_rtc_options;

rapt_status rapt_rtc_compile(const rapt_rtc *rtc, rapt_rtc_options own, const rapt_recipe *recipe,
                             rapt_binary *binary);

#endif
