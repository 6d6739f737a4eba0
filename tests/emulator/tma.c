/* The tensor memory accelerator. A box lies in shared memory as packed rows, swizzled. Outside the
 * map's extents a load gives zeros and a store is dropped. */
#include "emulator/memory.h"
#include "emulator/tensor_map.h"

#include <string.h>

enum { CHUNK = 16 };

void emu_check_map(const void *map) {
    const emu_map *m = map;
    if ((uintptr_t)map % 64 || m->mark != EMU_MAP_MARK) emu_fail("TMA is given no tensor map");
    if (m->rank != EMU_MAP_AXES) emu_fail("a copy has 5 axes, but its map has %u", m->rank);
}

static int box_bytes(const emu_map *m, const int corner[], int offset) {
    emu_check_map(m);
    int64_t bytes = m->element_bytes;
    for (int axis = 0; axis < EMU_MAP_AXES; axis++) bytes *= m->box[axis];
    emu_check_shared("TMA", offset, bytes >> 30 ? 1 << 30 : (int)bytes, EMU_LINE_BYTES);
    if (corner[0] * (int64_t)m->element_bytes % CHUNK)
        emu_fail("a box starts at element %d of a row, which is not aligned", corner[0]);
    return (int)bytes;
}

/* Addresses wrap around, as the hardware's do. */
static bool find_row(const emu_map *m, const int corner[], int row, uint64_t *address) {
    *address = m->base;
    for (int axis = 1; axis < EMU_MAP_AXES; row /= m->box[axis++]) {
        int64_t x = (int64_t)corner[axis] + row % m->box[axis];
        if ((uint64_t)x >= m->extent[axis]) return false;
        *address += (uint64_t)x * m->stride_bytes[axis];
    }
    return true;
}

static void move_box(const emu_map *m, const int corner[], int offset, int bytes, bool stores) {
    int row_bytes = (int)(m->box[0] * m->element_bytes);
    for (int row = 0; row < bytes / row_bytes; row++) {
        uint64_t address;
        int64_t end = find_row(m, corner, row, &address) ? m->extent[0] * m->element_bytes : 0;
        for (int column = 0; column < row_bytes; column += CHUNK) {
            int64_t at = corner[0] * (int64_t)m->element_bytes + column;
            int inside = at < 0 || at >= end ? 0 : (int)(end - at < CHUNK ? end - at : CHUNK);
            char *near =
                emu.shared + emu_swizzled(offset + row * row_bytes + column, (int)m->swizzle_bytes);
            char *far = (char *)(uintptr_t)(address + (uint64_t)at);
            if (inside == CHUNK) {
                stores ? memcpy(far, near, CHUNK) : memcpy(near, far, CHUNK);
                continue;
            }
            if (!stores) memset(near, 0, CHUNK);
            if (inside) memcpy(stores ? far : near, stores ? near : far, (size_t)inside);
        }
    }
}

void emu_box_load(int to, const void *map, const int corner[5], int barrier) {
    int bytes = box_bytes(map, corner, to);
    emu_async_write(emu_mbarrier_load(barrier), to, bytes);
    move_box(map, corner, to, bytes, false);
    emu_mbarrier_credit(barrier, bytes);
}

void emu_bulk_load(int to, const void *from, int bytes, int barrier) {
    emu_check_shared("a bulk load", to, bytes, CHUNK);
    if ((uintptr_t)from % CHUNK || bytes % CHUNK || bytes <= 0)
        emu_fail("a bulk load takes %d bytes at %p, and needs multiples of 16", bytes, from);
    emu_async_write(emu_mbarrier_load(barrier), to, bytes);
    memcpy(emu.shared + to, from, (size_t)bytes);
    emu_mbarrier_credit(barrier, bytes);
}

static int store_agent(void) {
    return EMU_STORE_AGENTS + emu_now.warp->number;
}

void emu_box_store(const void *map, const int corner[5], int from) {
    int bytes = box_bytes(map, corner, from);
    for (int axis = 0; axis < EMU_MAP_AXES; axis++) {
        if (corner[axis] < 0) emu_fail("a store's box starts at %d on axis %d", corner[axis], axis);
    }
    emu_now.thread->last_store = ++emu_now.warp->stores;
    emu_event event = emu_event_of(store_agent(), emu_now.warp->stores);
    for (int at = from; at < from + bytes; at += EMU_LINE_BYTES)
        emu_async_read(event, at / EMU_LINE_BYTES);
    move_box(map, corner, from, bytes, true);
}

void emu_stores_commit(void) {
    emu_now.thread->committed_store = emu_now.thread->last_store;
}

void emu_stores_wait_read(void) {
    emu_raise(&emu_now.warp->clock.seen[store_agent()], &emu_now.thread->committed_store, 1);
}

static void start_block(void) {
    emu_block *b = emu_now.block;
    for (int w = 0; w < b->warp_count; w++) b->warps[w].stores = 0;
    for (emu_thread *t = b->warps[0].threads; t < b->warps[0].threads + emu.threads; t++)
        t->last_store = t->committed_store = 0;
}

static void end_warp(void) {
    if (emu_now.warp->clock.seen[store_agent()] < emu_now.warp->stores)
        emu_fail("it ends without waiting for its TMA stores to read shared memory");
}

const emu_part emu_tma_part = {.start_block = start_block, .end_warp = end_warp};
