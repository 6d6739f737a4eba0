/* The part of XLA's foreign function interface that a handler needs. Its structs grow only at the
 * end. tests/python/xla_layout.c holds these against the real header. */
#ifndef RAPT_NATIVE_XLA_API_H
#define RAPT_NATIVE_XLA_API_H

#include <stddef.h>
#include <stdint.h>

/* The oldest version that has all of this. */
enum { XLA_MAJOR = 0, XLA_MINOR = 3 };
enum { XLA_METADATA_EXTENSION = 1, XLA_STRING_ATTRIBUTE = 4, XLA_CAPTURABLE = 1 };
enum { XLA_INVALID_ARGUMENT = 3, XLA_UNIMPLEMENTED = 12, XLA_INTERNAL = 13 };

typedef struct xla_error xla_error;

/* Each struct starts with its size and a list of extensions. */
typedef struct xla_head {
    size_t size;
    struct xla_extension *extension;
} xla_head;

typedef struct xla_version {
    xla_head head;
    int major, minor;
} xla_version;

typedef struct xla_metadata {
    size_t size;
    xla_version version;
    uint32_t traits;
} xla_metadata;

typedef struct xla_extension {
    size_t size;
    int type;
    void *next;
    xla_metadata *metadata; /* of an XLA_METADATA_EXTENSION */
} xla_extension;

typedef struct xla_new_error {
    xla_head head;
    const char *message;
    int code;
} xla_new_error;

typedef struct xla_stream_query {
    xla_head head;
    void *context, *stream;
} xla_stream_query;

typedef struct xla_device_query {
    xla_head head;
    void *context;
    int32_t index;
} xla_device_query;

typedef struct xla_api {
    xla_head head;
    xla_version version;
    const void *internal;
    xla_error *(*new_error)(xla_new_error *);
    void *before_stream[3];
    xla_error *(*stream)(xla_stream_query *);
    void *before_device[12];
    xla_error *(*device)(xla_device_query *);
} xla_api;

typedef struct xla_buffer {
    xla_head head;
    int type;
    void *data;
    int64_t axes, *shape;
} xla_buffer;

typedef struct xla_buffers {
    xla_head head;
    int64_t count;
    int *kinds;
    xla_buffer **at;
} xla_buffers;

typedef struct xla_bytes {
    const char *data;
    size_t size;
} xla_bytes;

typedef struct xla_attributes {
    xla_head head;
    int64_t count;
    int *kinds;
    xla_bytes **names;
    void **at;
} xla_attributes;

typedef struct xla_frame {
    xla_head head;
    const xla_api *api;
    void *context;
    int stage;
    xla_buffers operands, results;
    xla_attributes attributes;
} xla_frame;

#endif
