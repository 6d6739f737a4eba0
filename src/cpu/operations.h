/* The operations of users' functions, each as a loop over many words. */
#ifndef RAPT_CPU_OPERATIONS_H
#define RAPT_CPU_OPERATIONS_H

#include <stdint.h>

typedef struct rapt_loops {
    /* The code must not be an input's. */
    void (*operate)(int code, uint32_t *to, const uint32_t *a, const uint32_t *b, const uint32_t *c,
                    int count);
    void (*fetch)(uint32_t *to, const void *data, int type, const uint32_t *offsets, int count);
    /* to[row][n] = from[row], or from[picks[n] - row], for n below `width`. */
    void (*spread)(uint32_t *to, const uint32_t *from, int rows, int width);
    void (*skew)(uint32_t *to, const uint32_t *from, const int32_t *picks, int rows, int width);
    /* Each score becomes its `changed`, or -inf if it was that or is not `kept`. Either may be
     * null.
     */
    void (*replace)(float *scores, const uint32_t *changed, const uint32_t *kept, int count);
} rapt_loops;

#define RAPT_LOOPS_OF(set) rapt_loops_##set
#define RAPT_LOOPS(set) RAPT_LOOPS_OF(set)

#endif
