/* The rules of cuTensorMapEncodeTiled, from the driver's manual. */
#include "emulator/tensor_map.h"
#include "gpu/driver/cuda_api.h"

#include <string.h>

_Static_assert(sizeof(emu_map) <= 128, "a tensor map has 128 bytes");

static uint32_t element_bytes(unsigned type) {
    if (type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32) return 4;
    if (type == CU_TENSOR_MAP_DATA_TYPE_UINT16) return 2;
    return type == CU_TENSOR_MAP_DATA_TYPE_UINT8;
}

static const char *encode_axis(emu_map *m, const emu_map_request *r, unsigned axis) {
    uint64_t stride = axis ? r->stride_bytes[axis - 1] : m->element_bytes;
    if (!r->extent[axis] || r->extent[axis] > 1ULL << 32) return "an extent is not from 1 to 2^32";
    if (axis && (stride % 16 || stride >> 40))
        return "a stride is not a multiple of 16 bytes below 2^40";
    if (!r->box[axis] || r->box[axis] > 256) return "a side of the box is not from 1 to 256";
    if (r->steps[axis] != 1) return "the emulator has no boxes that skip elements";
    m->extent[axis] = r->extent[axis];
    m->stride_bytes[axis] = stride;
    m->box[axis] = (uint16_t)r->box[axis];
    return NULL;
}

const char *emu_encode_map(void *map, const emu_map_request *r) {
    if ((uintptr_t)map % 64) return "the map is not aligned to 64 bytes";
    if ((uintptr_t)r->base % 16) return "the base is not aligned to 16 bytes";
    if (!r->rank || r->rank > EMU_MAP_AXES) return "the rank is not from 1 to 5";
    if (r->swizzle > CU_TENSOR_MAP_SWIZZLE_128B || r->interleave || r->fill ||
        !element_bytes(r->type))
        return "the emulator does not have that swizzle, interleave, fill or type";
    emu_map m = {.mark = EMU_MAP_MARK,
                 .rank = r->rank,
                 .element_bytes = element_bytes(r->type),
                 .swizzle_bytes = 16U << r->swizzle,
                 .base = (uintptr_t)r->base};
    for (unsigned axis = 0; axis < r->rank; axis++) {
        const char *refusal = encode_axis(&m, r, axis);
        if (refusal) return refusal;
    }
    uint32_t row_bytes = m.box[0] * m.element_bytes;
    if (row_bytes % 16) return "a row of the box is not a multiple of 16 bytes";
    if (r->swizzle && row_bytes > m.swizzle_bytes)
        return "a row of the box is wider than the swizzle";
    if (r->swizzle && row_bytes < m.swizzle_bytes)
        return "the emulator has no rows that are narrower than their swizzle";
    memcpy(map, &m, sizeof m);
    return NULL;
}
