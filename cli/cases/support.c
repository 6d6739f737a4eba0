#include "cases/support.h"

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define MAX_THREADS 64

static void *or_exit(void *memory, int64_t count, size_t size) {
    if (memory) return memory;
    fprintf(stderr, "rapt: no memory for %.3g bytes\n", (double)count * (double)size);
    exit(EXIT_FAILURE);
}

void *allocate(int64_t count, size_t size) {
    return or_exit(calloc((size_t)larger(count, 1), size), count, size);
}

void *reallocate(void *memory, int64_t count, size_t size) {
    return or_exit(reallocarray(memory, (size_t)larger(count, 1), size), count, size);
}

char *copy_text(const char *text) {
    return or_exit(strdup(text), 1, strlen(text));
}

FILE *open_text(char **text, size_t *size) {
    return or_exit(open_memstream(text, size), 1, BUFSIZ);
}

bool is_standard_output(const char *path) {
    struct stat named, output;
    return !stat(path, &named) && !fstat(STDOUT_FILENO, &output) && named.st_dev == output.st_dev &&
           named.st_ino == output.st_ino && strcmp(path, "/dev/null") != 0;
}

bool holds_data(const char *path) {
    struct stat status;
    return !stat(path, &status) && S_ISREG(status.st_mode) && status.st_size;
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void sleep_for(double seconds) {
    struct timespec span = {(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)};
    nanosleep(&span, NULL);
}

int64_t core_count(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
}

typedef struct range_job {
    atomic_int_least64_t next;
    int64_t count, grain;
    range_task task;
    void *data;
} range_job;

static void *draw_ranges(void *data) {
    range_job *job = data;
    for (int64_t at; (at = atomic_fetch_add(&job->next, job->grain)) < job->count;) {
        job->task(job->data, at, smaller(at + job->grain, job->count));
    }
    return NULL;
}

void parallel_on(int64_t threads, int64_t count, int64_t grain, range_task task, void *data) {
    range_job job = {0, count, larger(grain, 1), task, data};
    pthread_t others[MAX_THREADS];
    int64_t wanted = smaller(smaller(threads, MAX_THREADS), divide_up(count, job.grain)) - 1;
    int started = 0;
    while (started < wanted && !pthread_create(&others[started], NULL, draw_ranges, &job))
        started++;
    draw_ranges(&job);
    while (started) pthread_join(others[--started], NULL);
}

void parallel(int64_t count, int64_t grain, range_task task, void *data) {
    parallel_on(core_count(), count, grain, task, data);
}

static uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27) * 0x94d049bb133111ebU;
    return x ^ x >> 31;
}

uint64_t random_bits(uint64_t stream, uint64_t index) {
    return scramble(scramble(stream + 1) + index * 0x9e3779b97f4a7c15U);
}

double random_uniform(uint64_t stream, uint64_t index) {
    return ((double)(random_bits(stream, index) >> 12) + 0.5) * 0x1p-52;
}

const number_format formats[RAPT_BOOL + 1] = {
    [RAPT_F32] = {4, 23, 127, 0x1.fffffep127, 0xff}, [RAPT_F16] = {2, 10, 15, 65504, 0xff},
    [RAPT_BF16] = {2, 7, 127, 0x1.fep127, 0xff},     [RAPT_E4M3] = {1, 3, 7, 448, 0xff},
    [RAPT_E4M3_FNUZ] = {1, 3, 8, 240, 0x80},         [RAPT_BOOL] = {1, 0, 1, 1, 0xff}};

double random_normal(uint64_t stream, uint64_t index) {
    return sqrt(-2 * log(random_uniform(stream, 2 * index))) *
           cos(2 * M_PI * random_uniform(stream, 2 * index + 1));
}

double relative_rounding(rapt_type type) {
    return ldexp(0.5, -formats[type].fraction_bits);
}

double least_rounding(rapt_type type) {
    return ldexp(relative_rounding(type), 1 - formats[type].bias);
}

static int exponent_of(const number_format *f, double x) {
    return (int)larger(x == 0 ? -f->bias : ilogb(x), 1 - f->bias);
}

double round_to(rapt_type type, double x) {
    const number_format *f = &formats[type];
    int last_place = exponent_of(f, x) - f->fraction_bits;
    x = ldexp(nearbyint(ldexp(x, -last_place)), last_place);
    return fmax(-f->largest, fmin(x, f->largest));
}

static float small_values[RAPT_BOOL][1 << 16];

static void tabulate_small_values(void) {
    for (rapt_type type = RAPT_F16; type < RAPT_BOOL; type++) {
        const number_format *f = &formats[type];
        int sign = 1 << (8 * f->bytes - 1), one = 1 << f->fraction_bits;
        for (int bits = 0; bits < sign; bits++) {
            int field = bits / one, fraction = bits % one;
            double x =
                ldexp(field ? one + fraction : 2 * fraction, field - f->bias - f->fraction_bits);
            if (x > f->largest) x = fraction ? NAN : INFINITY;
            small_values[type][bits] = (float)x;
            small_values[type][sign + bits] = (float)-x;
        }
    }
    small_values[RAPT_E4M3_FNUZ][0x80] = NAN;
}

double read_number(rapt_type type, const void *data, int64_t index) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static _Thread_local bool tabulated;
    if (type == RAPT_F32) return ((const float *)data)[index];
    if (type == RAPT_BOOL) return ((const uint8_t *)data)[index];
    if (!tabulated) tabulated = !pthread_once(&once, tabulate_small_values);
    if (formats[type].bytes == 2) return small_values[type][((const uint16_t *)data)[index]];
    return small_values[type][((const uint8_t *)data)[index]];
}

void write_number(rapt_type type, void *data, int64_t index, double x) {
    const number_format *f = &formats[type];
    int exponent = exponent_of(f, x);
    uint32_t bits = (uint32_t)ldexp(fabs(x), f->fraction_bits - exponent);
    bits += (uint32_t)(exponent + f->bias - 1) << f->fraction_bits;
    bits |= (uint32_t)(x < 0) << (8 * f->bytes - 1);
    memcpy((char *)data + index * f->bytes, &bits, (size_t)f->bytes);
}

/* The length of the UTF-8 character at `at`, or 0 if the bytes are none. */
static int character_length(const unsigned char *at) {
    if (*at < 0x80) return 1;
    if (*at < 0xc2 || *at > 0xf4) return 0;
    int length = *at < 0xe0 ? 2 : *at < 0xf0 ? 3 : 4;
    for (int i = 1; i < length; i++) {
        if (at[i] >> 6 != 2) return 0;
    }
    return length;
}

/* Bytes that are not UTF-8 are taken as Latin-1. */
void print_json_text(FILE *file, const char *text) {
    fputc('"', file);
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        int length = character_length(at);
        if (!length || *at < ' ') {
            fprintf(file, "\\u%04x", *at++);
            continue;
        }
        if (*at == '"' || *at == '\\') fputc('\\', file);
        at += fwrite(at, 1, (size_t)length, file) ? length : 1;
    }
    fputc('"', file);
}
