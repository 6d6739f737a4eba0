/* A kernel for test_tcgen05.py. It fills shared and tensor memory from images, runs a list of
 * instructions or else the product that Rapt would make of those operands, and saves tensor memory.
 * It also writes down Rapt's descriptors for that product. */
#include "gpu/prim/tcgen05.h"

enum { IMAGE_BYTES = 1 << 16, DONE = IMAGE_BYTES, ADDRESS = DONE + 8, DEPTH = 128, CHUNK = 32 };

typedef struct listed_product {
    uint64_t fp8, held, sum, a, b, instruction, add;
} listed_product;

typedef struct products_arguments {
    const rapt_bytes16 *shared;
    uint32_t *tmem; /* (lane, column) */
    const listed_product *list;
    listed_product *own;
    uint64_t count, type, width, a_across, b_across;
    listed_product first; /* where the sum and the operands start */
} products_arguments;

RAPT_INLINE void multiply_as_rapt(const products_arguments *a) {
    const listed_product f = a->first;
    const rapt_tmem_tile left = {(int)f.a, a->a_across != 0}, right = {(int)f.b, a->b_across != 0};
    if (f.held) rapt_tmem_multiply_held(a->type, f.sum, a->width, f.a, right, 0, DEPTH, false);
    if (!f.held) rapt_tmem_multiply(a->type, f.sum, a->width, left, right, DEPTH, false);
    for (int step = 0; step < DEPTH * rapt_type_size(a->type) / RAPT_TMEM_DEPTH_BYTES; step++) {
        a->own[step].a = rapt_tmem_descriptor(a->type, left, step);
        a->own[step].b = rapt_tmem_descriptor(a->type, right, step);
        a->own[step].instruction =
            rapt_tmem_instruction(a->type, a->width, left.across, right.across);
    }
}

RAPT_INLINE void multiply(const products_arguments *a) {
    for (const listed_product *p = a->list; p < a->list + a->count; p++) {
        if (p->held) rapt_tmem_mma_held(p->fp8, p->sum, p->a, p->b, p->instruction, p->add);
        if (!p->held) rapt_tmem_mma(p->fp8, p->sum, p->a, p->b, p->instruction, p->add);
    }
    if (!a->count) multiply_as_rapt(a);
    rapt_tmem_commit(DONE);
}

RAPT_INLINE void meet(void) {
    rapt_tmem_fence_before();
    rapt_barrier();
    rapt_tmem_fence_after();
}

RAPT_INLINE void products(const products_arguments *a) {
    uint32_t *row = a->tmem + rapt_thread() * RAPT_TMEM_COLUMNS;
    rapt_mbarriers_init(DONE, 1, 1);
    if (rapt_warp() == 0) rapt_tmem_allocate(ADDRESS, RAPT_TMEM_COLUMNS);
    meet();
    for (int n = rapt_thread(); n < IMAGE_BYTES / 16; n += RAPT_TMEM_LANES)
        *(rapt_bytes16 *)rapt_shared(16 * n) = a->shared[n];
    rapt_publish_shared();
    /* The other half of tensor memory stays as it starts. */
    for (int n = 0; n < RAPT_TMEM_COLUMNS / 2; n += 16)
        rapt_tmem_store16(rapt_tmem_own(n), row + n);
    rapt_tmem_await_stores();
    meet();
    if (rapt_thread() == 0) multiply(a);
    rapt_wait(DONE, 0);
    rapt_tmem_fence_after();
    for (int n = 0; n < RAPT_TMEM_COLUMNS; n += CHUNK) {
        rapt_tmem_load((float *)row + n, CHUNK, rapt_tmem_own(n));
        rapt_tmem_await_loads((float *)row + n, CHUNK);
    }
    meet();
    if (rapt_warp() == 0) rapt_tmem_free(0, RAPT_TMEM_COLUMNS);
}

RAPT_KERNEL(products, products_arguments, RAPT_TMEM_LANES, 1)
