/* Eight elements of a 16-bit or fp32 tensor at a time, at an address aligned to 16 bytes. */
#ifndef RAPT_BLACKWELL_EIGHTS_H
#define RAPT_BLACKWELL_EIGHTS_H

#include "gpu/prim/device.h"

RAPT_INLINE rapt_bytes16 pack_eight(int type, const float *x) {
    rapt_bytes16 packed;
    RAPT_EACH (n, 4) packed.word[n] = rapt_pack(type, x[2 * n], x[2 * n + 1]);
    return packed;
}

RAPT_INLINE void load_four(float *x, const void *from) {
    rapt_bytes16 quad = *(const rapt_bytes16 *)from;
    RAPT_EACH (n, 4) x[n] = rapt_bits_float(quad.word[n]);
}

RAPT_INLINE void load_eight(float *x, const void *data, int type, int64_t offset) {
    if (type == RAPT_F32) {
        RAPT_EACH (half, 2) load_four(x + 4 * half, (const float *)data + offset + 4 * half);
        return;
    }
    rapt_bytes16 packed = *(const rapt_bytes16 *)((const uint16_t *)data + offset);
    RAPT_EACH (n, 8) x[n] = rapt_unpack(type, packed.word[n / 2], n % 2);
}

RAPT_INLINE void store_eight(void *data, int type, int64_t offset, const float *x) {
    if (type != RAPT_F32) {
        *(rapt_bytes16 *)((uint16_t *)data + offset) = pack_eight(type, x);
        return;
    }
    RAPT_EACH (half, 2) {
        rapt_bytes16 quad;
        RAPT_EACH (n, 4) quad.word[n] = rapt_float_bits(x[4 * half + n]);
        ((rapt_bytes16 *)((float *)data + offset))[half] = quad;
    }
}

/* A gradient is fp32 or has the inputs' type. */
RAPT_INLINE int gradient_type(const rapt_tensor *gradient) {
    return gradient->type == RAPT_F32 ? RAPT_F32 : TYPE;
}

#endif
