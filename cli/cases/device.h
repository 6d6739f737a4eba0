/* Memory, a stream and a clock on the one device that the process works on. */
#ifndef RAPT_CLI_DEVICE_H
#define RAPT_CLI_DEVICE_H

#include "cases/support.h"

typedef struct device_name {
    rapt_device kind;
    int32_t index;
    bool given; /* else the first GPU, or the CPU */
} device_name;

extern const char *const device_kinds[RAPT_HIP + 1];

rapt_status device_parse(const char *text, device_name *name);
rapt_status device_open(device_name *name, rapt_device_info *info);
void *device_stream(void);

/* One block that only grows; each call ends the use of the last one's. */
rapt_status device_reserve(int64_t bytes, char **memory);

/* These take effect in the stream's order, and the host's side is free when they return. */
rapt_status device_fill(void *to, uint8_t byte, int64_t bytes);
rapt_status device_upload(void *to, const void *from, int64_t bytes);
rapt_status device_copy(void *to, const void *from, int64_t bytes);
/* The copy lasts until the next download. */
rapt_status device_download(const void *from, int64_t bytes, char **copy);
rapt_status device_wait(void);

/* A GPU's stream stands still for `pause` seconds first, while the host queues the work. */
rapt_status device_clock_start(double pause);
rapt_status device_clock_stop(double *seconds);

/* GPUs only: records the stream's work between the first two calls, to be replayed. */
rapt_status device_graph_begin(void);
rapt_status device_graph_end(void **graph);
rapt_status device_graph_launch(void *graph);
void device_graph_destroy(void *graph);

#endif
