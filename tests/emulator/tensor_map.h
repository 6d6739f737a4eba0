/* What the emulator keeps in the 128 bytes of a tensor map. */
#ifndef RAPT_EMULATOR_TENSOR_MAP_H
#define RAPT_EMULATOR_TENSOR_MAP_H

#include <stdint.h>

enum { EMU_MAP_AXES = 5, EMU_MAP_MARK = 0x70614d54 };

typedef struct emu_map {
    uint32_t mark, rank, element_bytes, swizzle_bytes; /* 16 is no swizzle */
    uint64_t base, extent[EMU_MAP_AXES], stride_bytes[EMU_MAP_AXES];
    uint16_t box[EMU_MAP_AXES];
} emu_map;

/* The arguments of cuTensorMapEncodeTiled that say what is copied. */
typedef struct emu_map_request {
    unsigned type, rank, interleave, swizzle, fill;
    const void *base;
    const uint64_t *extent, *stride_bytes; /* the innermost axis has no stride */
    const uint32_t *box, *steps;
} emu_map_request;

/* Returns null, or why the driver would refuse. */
const char *emu_encode_map(void *map, const emu_map_request *request);

#endif
