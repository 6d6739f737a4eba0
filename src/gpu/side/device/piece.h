/* Pieces of rows in global memory, of any type, strides and alignment. */
#ifndef RAPT_KERNELS_COMMON_PIECE_H
#define RAPT_KERNELS_COMMON_PIECE_H

#include "gpu/prim/fragment.h"
#include "gpu/side/device/arguments.h"

typedef struct rapt_piece {
    float at[RAPT_PIECE];
} rapt_piece;

/* Elements `first` onwards of the row at an element offset, which ends at `dim`. */
typedef struct rapt_piece_place {
    char *address;
    int64_t step; /* in elements */
    int type, count;
} rapt_piece_place;

/* `type` is the tensor's. Where the caller knows it as a constant, the other types' code goes. */
RAPT_INLINE rapt_piece_place rapt_piece_at(const rapt_tensor *t, int type, int64_t row, int first,
                                           int dim) {
    int64_t step = t->stride[RAPT_LAST_AXIS];
    rapt_piece_place place = {(char *)t->data + (row + first * step) * rapt_type_size(type), step,
                              type, rapt_min(dim - first, RAPT_PIECE)};
    return place;
}

RAPT_INLINE bool rapt_piece_is_wide(rapt_piece_place place) {
    return !rapt_is_fp8(place.type) && place.step == 1 && place.count == RAPT_PIECE &&
           (uint64_t)place.address % 16 == 0;
}

RAPT_INLINE rapt_piece rapt_zero_piece(void) {
    rapt_piece zero = {{0.0f}};
    return zero;
}

/* From and to 16-byte aligned floats. */
RAPT_INLINE rapt_piece rapt_load_floats(const void *from) {
    rapt_bytes16 halves[2] = {((const rapt_bytes16 *)from)[0], ((const rapt_bytes16 *)from)[1]};
    rapt_piece piece;
    RAPT_EACH (i, RAPT_PIECE) piece.at[i] = rapt_bits_float(halves[i / 4].word[i % 4]);
    return piece;
}

RAPT_INLINE void rapt_store_floats(void *to, rapt_piece piece) {
    RAPT_EACH (half, 2) {
        rapt_bytes16 bytes;
        RAPT_EACH (i, 4) bytes.word[i] = rapt_float_bits(piece.at[4 * half + i]);
        ((rapt_bytes16 *)to)[half] = bytes;
    }
}

/* Elements past the row's end are zeros. */
RAPT_INLINE rapt_piece rapt_load_piece(rapt_piece_place from) {
    rapt_piece piece = rapt_zero_piece();
    if (!rapt_piece_is_wide(from)) {
        RAPT_EACH (i, RAPT_PIECE) {
            if (i < from.count) piece.at[i] = rapt_read(from.address, from.type, i * from.step);
        }
    } else if (from.type == RAPT_F32) {
        piece = rapt_load_floats(from.address);
    } else {
        rapt_bytes16 bytes = *(const rapt_bytes16 *)from.address;
        RAPT_EACH (i, RAPT_PIECE) piece.at[i] = rapt_unpack(from.type, bytes.word[i / 2], i % 2);
    }
    return piece;
}

RAPT_INLINE rapt_bytes16 rapt_pack_piece(int type, rapt_piece piece) {
    rapt_bytes16 bytes;
    RAPT_EACH (w, 4) bytes.word[w] = rapt_pack(type, piece.at[w + w], piece.at[w + w + 1]);
    return bytes;
}

RAPT_INLINE void rapt_store_piece(rapt_piece_place to, rapt_piece piece) {
    if (!rapt_piece_is_wide(to)) {
        RAPT_EACH (i, RAPT_PIECE) {
            if (i < to.count) rapt_write(to.address, to.type, i * to.step, piece.at[i]);
        }
    } else if (to.type == RAPT_F32) {
        rapt_store_floats(to.address, piece);
    } else {
        *(rapt_bytes16 *)to.address = rapt_pack_piece(to.type, piece);
    }
}

RAPT_INLINE rapt_piece rapt_piece_times(rapt_piece piece, float factor) {
    RAPT_EACH (i, RAPT_PIECE) piece.at[i] *= factor;
    return piece;
}

#endif
