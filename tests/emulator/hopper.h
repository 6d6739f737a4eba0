/* Stands in for prim/hopper_ptx.h and the generated wgmma. Waits are macros so that a message can
 * name their line, and an mbarrier takes its name from the text that sets it up. */
#ifndef RAPT_EMULATOR_HOPPER_H
#define RAPT_EMULATOR_HOPPER_H

#define EMU_TEXT(x) #x
#define EMU_SITE_AT(line) __FILE_NAME__ ":" EMU_TEXT(line)
#define EMU_SITE EMU_SITE_AT(__LINE__)

#define rapt_take_registers(count) emu_set_registers(count, true, EMU_SITE)
#define rapt_give_registers(count) emu_set_registers(count, false, EMU_SITE)
#define rapt_named_sync(id, threads) emu_named_barrier(id, threads, true, EMU_SITE)
#define rapt_named_arrive(id, threads) emu_named_barrier(id, threads, false, EMU_SITE)

RAPT_INLINE uint32_t rapt_shared_address(int offset) {
    return (uint32_t)offset;
}

RAPT_INLINE bool rapt_elect(void) {
    emu_warp_barrier();
    return rapt_lane() == 0;
}

#define rapt_publish_shared emu_proxy_fence
#define rapt_drops_reads emu_drop_reads

RAPT_INLINE void emu_mbarriers_init(int first, int count, int arrivals, const char *name) {
    int n = rapt_thread();
    if (n < count) emu_mbarrier_init(first + 8 * n, arrivals, name, n);
}

#define rapt_mbarriers_init(first, count, arrivals)                                                \
    emu_mbarriers_init(first, count, arrivals, #first)
#define rapt_arrive(barrier) emu_arrive(barrier, 0)
#define rapt_arrive_expecting emu_arrive
#define rapt_arrive_after_copies emu_arrive_after_copies
#define rapt_wait(...) emu_wait(__VA_ARGS__, EMU_SITE)
#define rapt_peek(...) emu_peek(__VA_ARGS__, EMU_SITE)

/* Only the blocks of a cluster need this. */
RAPT_INLINE void rapt_mbarrier_publish(void) {}

/* Every loop that waits for another block calls rapt_trap_if_stuck. */
#define rapt_trap_if_stuck(since) ((void)(since), emu_poll(EMU_SITE))
RAPT_INLINE void rapt_pause(void) {}
RAPT_INLINE void rapt_prefetch(const void *) {}

EMU_ROUTINE int rapt_load_acquire(const int *at) {
    emu_acquire(at);
    return *at;
}

EMU_ROUTINE void rapt_increment_release(int *at) {
    emu_signal(at, true);
    ++*at;
}

RAPT_INLINE void rapt_copy_unless_negative(int offset, const void *from, int number) {
    rapt_copy_async(offset, from, number >= 0);
}

RAPT_INLINE uint64_t rapt_pinned_address(uint64_t address) {
    return address;
}

RAPT_INLINE rapt_bytes16 rapt_load_fresh16(const rapt_bytes16 *at) {
    emu_access_global(at, sizeof *at, EMU_FRESH_READ);
    return *at;
}

#define rapt_prefetch_map emu_check_map
#define rapt_bulk_load emu_bulk_load
#define rapt_bulk_load_kept(to, from, bytes, barrier, policy)                                      \
    emu_bulk_load(to, from, bytes, barrier)
#define rapt_stores_commit emu_stores_commit
#define rapt_stores_wait_read emu_stores_wait_read

RAPT_INLINE void rapt_box_prefetch(const void *map, rapt_corner) {
    emu_check_map(map);
}

RAPT_INLINE void rapt_box_load(int to, const void *map, rapt_corner corner, int barrier, uint64_t) {
    emu_box_load(to, map, corner.at, barrier);
}

RAPT_INLINE void rapt_box_store(const void *map, rapt_corner corner, int from) {
    emu_box_store(map, corner.at, from);
}

#define rapt_products_begin emu_products_fence
#define rapt_products_commit emu_products_commit
#define rapt_products_wait emu_products_wait
#define rapt_stmatrix emu_stmatrix

RAPT_INLINE void rapt_pin(float *, int) {}
RAPT_INLINE void rapt_pin_words(uint32_t *, int) {}

RAPT_INLINE emu_element emu_element_of(int type) {
    return type == RAPT_E4M3 ? EMU_E4M3 : type == RAPT_BF16 ? EMU_BF16 : EMU_F16;
}

template <int ELEMENT, int TRANSPOSE_A, int TRANSPOSE_B, int COUNT>
RAPT_INLINE void rapt_wgmma(float (&sum)[COUNT], uint64_t a, uint64_t b, bool add) {
    int flags = TRANSPOSE_A * EMU_TRANSPOSE_A | TRANSPOSE_B * EMU_TRANSPOSE_B | add * EMU_ADD;
    emu_wgmma(emu_element_of(ELEMENT), flags, sum, COUNT, nullptr, a, b);
}

template <int ELEMENT, int TRANSPOSE_A, int TRANSPOSE_B, int COUNT>
RAPT_INLINE void rapt_wgmma(float (&sum)[COUNT], const uint32_t *a, uint64_t b, bool add) {
    int flags = TRANSPOSE_B * EMU_TRANSPOSE_B | add * EMU_ADD;
    emu_wgmma(emu_element_of(ELEMENT), flags, sum, COUNT, a, 0, b);
}

RAPT_INLINE uint32_t rapt_permute(uint32_t low, uint32_t high, uint32_t nibbles) {
    uint32_t result = 0;
    for (int n = 0; n < 4; n++, nibbles >>= 4) {
        int8_t byte = (int8_t)(((uint64_t)high << 32 | low) >> 8 * (nibbles & 7));
        result |= (uint32_t)(uint8_t)(nibbles & 8 ? byte >> 7 : byte) << 8 * n;
    }
    return result;
}

#define rapt_magnitude __builtin_fabsf
#define rapt_quick_tanh __builtin_tanhf

RAPT_INLINE uint32_t rapt_pack_e4m3(float first, float second, float third, float fourth) {
    return rapt_encode(RAPT_E4M3, first) | rapt_encode(RAPT_E4M3, second) << 8 |
           rapt_encode(RAPT_E4M3, third) << 16 | rapt_encode(RAPT_E4M3, fourth) << 24;
}

/* CUDA's own functions that the Hopper kernels call. */
/* NOLINTBEGIN(bugprone-reserved-identifier) */
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __syncthreads_or emu_barrier

template <class T> RAPT_INLINE T min(T a, T b) {
    return a < b ? a : b;
}

template <class T> RAPT_INLINE T max(T a, T b) {
    return a > b ? a : b;
}

RAPT_INLINE uint32_t __shfl_up_sync(uint32_t, uint32_t x, int step) {
    return rapt_shuffle(x, rapt_lane() < step ? rapt_lane() : rapt_lane() - step);
}

RAPT_INLINE uint32_t __funnelshift_lc(uint32_t low, uint32_t high, uint32_t shift) {
    return (uint32_t)(((uint64_t)high << 32 | low) << min(shift, 32U) >> 32);
}
/* NOLINTEND(bugprone-reserved-identifier) */

#endif
