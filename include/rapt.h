/* Rapt: fused attention, forward, backward and cached decoding, on GPUs and CPUs.
 *
 * Describe a problem, plan it once, then run the plan as often as you like:
 *
 *     rapt_problem p = {.struct_size = sizeof p, .batch = 1, .len_q = T, .len_k = T,
 *                       .heads_q = H, .dim_qk = D, .flags = RAPT_CAUSAL,
 *                       .q = rapt_dense(q, RAPT_F32, T, H, D), ... .k, .v, .out};
 *     rapt_plan *plan;
 *     if (rapt_plan_create(&p, RAPT_FORWARD, &plan)) puts(rapt_last_error());
 *     rapt_context c = {.struct_size = sizeof c, .workspace_size = rapt_plan_workspace(plan)};
 *     c.workspace = malloc(c.workspace_size);
 *     rapt_run(plan, &p, &c);
 *
 * Start each struct from zeros: a zero field is off, or takes its default. Structs that start with
 * `struct_size` grow only at the end. docs/c-api.md is the guide to this header. */
#ifndef RAPT_H
#define RAPT_H

#include <stddef.h>
#include <stdint.h>

#define RAPT_VERSION_MAJOR 0
#define RAPT_VERSION_MINOR 1
#define RAPT_VERSION_PATCH 0

/* The most tokens in a tensor, and the largest position. */
#define RAPT_MAX_LENGTH (1 << 28)
/* The widest head. dim_qk may also be up to RAPT_MAX_LATENT_DIM; the CPU has no limit. */
#define RAPT_MAX_GPU_DIM 512
#define RAPT_MAX_LATENT_DIM 576
/* The most tensors, and the most numbers, that a problem's functions may capture. */
#define RAPT_MAX_CAPTURED 8
#define RAPT_MAX_NUMBERS 32

typedef enum rapt_status {
    RAPT_OK = 0,
    RAPT_INVALID_ARGUMENT = 1,
    RAPT_UNSUPPORTED = 2, /* a valid problem that this device cannot run */
    RAPT_OUT_OF_MEMORY = 3,
    RAPT_NO_DEVICE = 4,
    RAPT_NO_COMPILER = 5,
    RAPT_COMPILE_ERROR = 6,
    RAPT_DEVICE_ERROR = 7,
    RAPT_FILE_ERROR = 8,
} rapt_status;

typedef enum rapt_device { RAPT_CPU = 0, RAPT_CUDA = 1, RAPT_HIP = 2 } rapt_device;

/* The last two give higher derivatives; see t_q in rapt_problem. */
typedef enum rapt_pass {
    RAPT_FORWARD = 0,
    RAPT_BACKWARD = 1,
    RAPT_FORWARD_TANGENT = 2,
    RAPT_BACKWARD_TANGENT = 3,
} rapt_pass;

typedef enum rapt_type {
    RAPT_ABSENT = 0,
    RAPT_F32 = 1,
    RAPT_F16 = 2,
    RAPT_BF16 = 3,
    RAPT_E4M3 = 4,
    RAPT_E4M3_FNUZ = 5,
    RAPT_BOOL = 6, /* one byte; non-zero is true */
    RAPT_I32 = 7,  /* for key_indices, and for what functions capture */
    RAPT_I64 = 8,  /* only for what functions capture */
    /* DeepSeek's fp8 cache rows, for k and v under a bf16 q; docs/latent.md has their layouts. v is
     * k itself, heads_kv is 1 and dim_v is 512. Strides count bytes; `data` and the strides of
     * pages and of 656-byte tokens are multiples of 16. */
    RAPT_ROWS_656 = 9,  /* dim_qk is 576 */
    RAPT_ROWS_584 = 10, /* dim_qk is 512; it needs a page_table, and a token stride of 584 */
} rapt_type;

/* Bits of rapt_problem.flags. */
enum {
    RAPT_CAUSAL = 1 << 0,    /* a query sees no key after its own position */
    RAPT_TOP_LEFT = 1 << 1,  /* query i is at position i, not at i + len_k - len_q */
    RAPT_HAS_SCALE = 1 << 2, /* else the scale is dim_qk^-0.5; (dim_qk + dim_v)^-0.5 with qv */
    RAPT_HAS_WINDOW_LEFT = 1 << 3,
    RAPT_HAS_WINDOW_RIGHT = 1 << 4,
    RAPT_DETERMINISTIC = 1 << 5, /* backward gives the same bits on every run */
    RAPT_INVARIANT = 1 << 6,     /* a row's output bits do not depend on batching or paging */
    RAPT_ANY_LAYOUT = 1 << 7,    /* plan for any strides and alignment, not only the given kind */
    RAPT_ROTARY_INTERLEAVED = 1 << 8, /* rotate pairs (2n, 2n+1), not (n, n + rotary_dim/2) */
    RAPT_ROTARY_FIXED_QUERY = 1 << 9, /* every query takes the first new key's rotation */
    RAPT_FAST_ACCUMULATE = 1 << 10,   /* fp8 sums stay in the tensor cores; long rows drift */
    RAPT_SHARED_PAGE_TABLE = 1 << 11, /* page_table_stride is 0 on purpose: one row serves all */
    RAPT_CHECK_INDICES = 1 << 12,     /* CPU only: a run refuses a bad index, and writes nothing */
    /* v is the first columns of k, and the caller will add d_v to d_k. Backward may then do that
     * itself, which is faster, and leave zeros in d_v. */
    RAPT_JOIN_D_V = 1 << 13,
};

/* Bits that a run sets in *rapt_problem.faults when an index array holds a bad value. The value is
 * clamped, or its page reads as zeros and takes no write, so no access goes out of bounds. */
enum {
    RAPT_FAULT_OFFSET = 1 << 0, /* offsets decrease or leave the tensor */
    RAPT_FAULT_LENGTH = 1 << 1, /* a length, start or position is negative or too large */
    RAPT_FAULT_PAGE = 1 << 2,   /* a page number, cache index or slot is out of range */
    RAPT_FAULT_ROTARY = 1 << 3, /* a position is past the rotary tables */
    RAPT_FAULT_READ = 1 << 4,  /* a function reads outside a tensor, or meets an int over 32 bits */
    RAPT_FAULT_INDEX = 1 << 5, /* an entry of key_indices is out of range, and was skipped */
};

/* A strided array in the device's memory; it is given when `type` is set. Strides count elements,
 * along (batch, token, head, last), and zero broadcasts. The comments below mark the axes that a
 * tensor lacks with a dash. */
typedef struct rapt_tensor {
    void *data;
    rapt_type type;
    int64_t stride[4];
} rapt_tensor;

/* Where the sequences lie along a token axis. With nothing set, sequence b is the whole of batch
 * entry b. A sequence's slot is the tokens set aside for it. The arrays are in the device's memory
 * and are read only by a run. */
typedef struct rapt_sequences {
    const int32_t *offsets;     /* [batch + 1] packed: b's slot is offsets[b] to offsets[b + 1];
                                   the token axis counts all tokens, and batch strides are 0 */
    const int32_t *starts;      /* [batch] tokens to skip at the front of the slot */
    const int32_t *lengths;     /* [batch] tokens that count, from the start */
    const int32_t *length_sums; /* [batch + 1] the same as running sums; excludes `lengths` */
    const int32_t *positions;   /* [batch] each sequence's own addition to `position` */
    int64_t position;           /* of the first token in a longer sequence, for masks and dropout */
    int64_t max_length;         /* a hint for speed; a wrong value changes no result */
} rapt_sequences;

/* An array in the device's memory that a function reads as name[i][j], with an index for each axis.
 * It must span under 2^31 elements. A plan binds its name, type and number of axes. */
typedef struct rapt_captured {
    const char *name;
    const void *data;
    rapt_type type;
    int32_t axes; /* 0 to 4 */
    int64_t extent[4], stride[4];
} rapt_captured;

/* A number that a function reads by name. A plan binds its name and type. */
typedef struct rapt_number {
    const char *name;
    rapt_type type; /* RAPT_F32 or RAPT_I32 */
    double value;
} rapt_number;

/* One attention call. For query row i of a sequence with Sq queries and Sk keys,
 *
 *     p = queries.position + i + (Sk - Sq, or 0 with RAPT_TOP_LEFT)     j = keys.position + column
 *     s = scale * (q.k + qv.v);  s = softcap * tanh(s / softcap);  s += bias - slope * |p - j|
 *
 * then come score_mod, the masks, the softmax (with the sink as one more logit), dropout and the
 * product with v. A row that sees no key, and a row in no sequence, gets zeros and an LSE of -inf.
 *
 * A plan binds the device, flags, types, head counts, head dims and which options are on. Its
 * batch and lengths are upper bounds. Pointers, strides and option values belong to each run. */
typedef struct rapt_problem {
    size_t struct_size;
    rapt_device device;
    int32_t device_index;
    uint64_t flags;

    int64_t batch, len_q, len_k;
    int64_t heads_q, heads_kv; /* heads_kv divides heads_q; 0 means heads_q */
    int64_t dim_qk, dim_v;     /* dim_v 0 means dim_qk */

    /* (batch, token, head, dim). k and v share a type: q's, or fp8 under a 16-bit q. out has q's
     * type or fp32; from fp8 queries, any of fp32, fp16 and bf16. */
    rapt_tensor q, k, v, out;

    /* Optional fp32 outputs of forward. Backward needs `stats` or, failing that, `lse`. */
    rapt_tensor lse;       /* (batch, token, head, -) natural log of the row's sum of exp(s) */
    rapt_tensor stats;     /* (batch, token, head, 2) a reference score m near the row's largest,
                              and log sum exp(s - m): LSE in two parts, exact on huge scores */
    rapt_tensor max_logit; /* (batch, -, head, -) the largest s; batch stride 0 reduces over it */

    /* Backward. Each gradient is optional, is shaped as its input and has its type or fp32. d_bias
     * and d_sinks are summed over the axes on which their own stride is 0. */
    rapt_tensor d_out, d_lse; /* inputs; d_out has q's type or fp32, d_lse is optional fp32 */
    rapt_tensor d_q, d_k, d_v, d_bias, d_sinks;

    float scale;   /* with RAPT_HAS_SCALE; any finite value */
    float softcap; /* positive, or 0 for none */
    /* With their flags: p - left <= j <= p + right. A side of -1 is an offset like any other. */
    int64_t window_left, window_right;
    int64_t chunk; /* floor(p / chunk) == floor(j / chunk) */
    rapt_sequences queries, keys;

    /* (batch, query token, head, key token). Tokens are numbered as along q's and k's token axes,
     * so under packing they run through all sequences. */
    rapt_tensor bias;         /* fp32, fp16 or bf16; -inf masks */
    rapt_tensor mask;         /* RAPT_BOOL; true keeps */
    rapt_tensor block_mask;   /* RAPT_BOOL, indexed by token / block_q and token / block_k */
    rapt_tensor probs;        /* forward output for debugging: the softmax before dropout */
    rapt_tensor dropout_mask; /* forward output, RAPT_BOOL: true where dropout keeps */
    int64_t block_q, block_k;

    rapt_tensor alibi_slopes; /* (batch, -, head, -) fp32 */
    rapt_tensor sinks;        /* (batch, -, head, -) fp32, fp16 or bf16 */

    float dropout;                         /* probability of dropping, in [0, 1] */
    uint64_t dropout_seed, dropout_offset; /* each is added to the value behind its pointer */
    const uint64_t *dropout_seed_at, *dropout_offset_at; /* optional, in the device's memory */
    uint64_t *dropout_state;         /* optional: forward writes {seed, offset} as used */
    int64_t first_batch, first_head; /* of this shard in a larger problem, for dropout */

    /* Caches; forward only. When paged, the batch axis of k and v counts pages, token t of
     * sequence b is at [page_table[b][t / page_size], t % page_size], and len_k is the tokens
     * that a row of the table can hold. */
    const int32_t *page_table;
    int64_t page_table_stride;  /* elements from one row of the table to the next */
    int64_t page_size;          /* tokens in a page */
    const int32_t *cache_index; /* [batch] each sequence's entry of k and v, or row of the table */
    int64_t cache_entries;      /* with cache_index: how many entries or rows there are */
    int64_t page_count;         /* with page_table: how many pages k and v hold */

    /* Forward first writes these after each sequence's keys, then attends to old and new. They
     * have q's type and need keys.lengths, which is not updated. An fp8 cache stores them divided
     * by its descale. */
    rapt_tensor k_new, v_new; /* (batch, token, KV head, dim) */
    int64_t len_new;          /* the length of their token axis */
    rapt_sequences new_keys;  /* only offsets and lengths apply */

    /* Rotates the queries and the new keys. New token i takes row r + i of the tables, where r is
     * rotary_positions[b], or else the index at which it is stored. */
    rapt_tensor rotary_cos, rotary_sin; /* (-, rotary_rows, -, rotary_dim / 2) */
    int64_t rotary_rows, rotary_dim;
    const int32_t *rotary_positions;

    rapt_tensor qv; /* (batch, token, head, dim_v) latent attention; forward only */
    rapt_tensor q_descale, k_descale, v_descale; /* (batch, -, KV head, -) fp32 factors for fp8 */

    int64_t splits;       /* parts of the keys in forward, if 32 MiB holds them; 0 chooses */
    int64_t reserved_sms; /* GPU multiprocessors that persistent kernels leave free */
    uint32_t *faults;     /* optional, in the device's memory: a run ORs RAPT_FAULT_* bits in */

    /* Overrides for tests and tuning, such as "family=portable" or "family=avx2". The default is
     * the environment's RAPT_KERNELS. */
    const char *kernels;

    /* Forward only: a mask over each sequence's last Sq keys, its drafts. Element n of a query's
     * row is for key Sk - Sq + n. It hides no earlier key, and none from n = draft_width on. */
    rapt_tensor draft_mask; /* (batch, query token, -, draft_width) RAPT_BOOL; true keeps */
    int64_t draft_width;    /* at least len_q, unless the queries have offsets or lengths */

    /* (batch, token, KV head, -) fp32, laid out in entries or pages as k is: a further factor for
     * each row of an fp8 k and v, such as rapt_store writes. Give both or neither; forward only. */
    rapt_tensor k_token_descale, v_token_descale;

    /* With page_table: how many keys at the start of each sequence lie in the first sequence's
     * pages, so that a GPU can read them once for the batch. A run checks it for each sequence, so
     * a wrong value costs only time. A plan made with any value but 0 runs with any value. */
    int64_t shared_prefix;

    /* Functions of your own, in the subset of C that docs/functions.md describes. Both are given
     * the ints b, h, q_idx (which is p) and kv_idx (which is j). A plan binds their text. */
    const char
        *score_mod;       /* is also given `score`, and returns a new one: "score + t[h][kv_idx]" */
    const char *mask_mod; /* returns whether the score is kept: "q_idx - kv_idx < width" */
    /* What they read. These three arrays are in the host's memory. */
    const rapt_captured *captured;
    const rapt_number *numbers;
    int64_t captured_count, number_count;
    /* Backward, optional: a gradient for each of `captured`, with a stride for each of its axes, in
     * fp32, fp16 or bf16. One with no type is left out. A plan's sizes are upper bounds. */
    const rapt_tensor *d_captured;
    struct rapt_functions *functions; /* Rapt's own; leave it null */

    /* Tangents: the rate at which each tensor changes as q, k and v move along t_q, t_k and t_v.
     * Each has its tensor's shape and type. RAPT_FORWARD_TANGENT writes what forward does, and
     * also t_out and the optional t_lse. RAPT_BACKWARD_TANGENT reads all five beside backward's
     * inputs, and writes the gradients' tangents to d_q, d_k and d_v; d_out and d_lse stay fixed.
     */
    rapt_tensor t_q, t_k, t_v, t_out, t_lse;

    /* Each query sees only the keys in its list, and the other masks apply on top. An entry numbers
     * a block of key_block keys, from the sequence's first key. Entries are in any order, -1 means
     * none, and a repeated one counts each time. A head stride of 0 gives all heads one list. */
    rapt_tensor key_indices; /* (batch, query token, KV head, index_count) RAPT_I32 */
    int64_t index_count;     /* a plan's is an upper bound */
    int64_t key_block;       /* 0 means 1; a plan binds it */

    /* Optional, [2] in the device's memory: added to first_batch and first_head. It serves a
     * program that is the same on every device. */
    const int32_t *shard_origin;

    /* Optional, in the device's memory: runs remember here which tiles mask, block_mask and
     * mask_mod hide or keep, so that only the first has to find out. rapt_plan_mask_memo gives the
     * size. Zero it at first, and when anything changes that docs/functions.md lists. */
    uint8_t *mask_memo;
    int64_t mask_memo_size; /* in bytes */
} rapt_problem;

/* Calls task(data, i) once for each i in [0, count), on any threads and in any order, and returns
 * when all are done. Tasks never wait for one another. */
typedef void (*rapt_parallel_for)(void *pool, int64_t count, void (*task)(void *data, int64_t i),
                                  void *data);

/* What the caller lends to one run. */
typedef struct rapt_context {
    size_t struct_size;
    void *workspace; /* in the device's memory; any alignment, any contents */
    size_t workspace_size;
    void *stream;                   /* a CUstream or hipStream_t */
    rapt_parallel_for parallel_for; /* CPU; by default Rapt's own pool */
    void *pool;
    int64_t threads; /* CPU: the most threads to use; 0 means all */
} rapt_context;

/* Merges results over disjoint sets of keys into the result over their union. */
typedef struct rapt_merge_problem {
    size_t struct_size;
    rapt_device device;
    int32_t device_index;
    int64_t parts, batch, len_q, heads, dim;
    rapt_tensor part_out, part_lse; /* part 0; an LSE of either infinity marks an empty row */
    int64_t part_out_stride, part_lse_stride; /* elements from one part to the next */
    rapt_tensor out, lse;                     /* lse is optional; both may be part 0 itself */
} rapt_merge_problem;

/* Writes keys and values into a cache. Token i goes to slot slots[i], which is token
 * slots[i] % page_size of page slots[i] / page_size. A slot of -1 skips its token. So does any
 * other slot outside the cache, which sets RAPT_FAULT_PAGE. No two tokens may have the same slot.
 */
typedef struct rapt_store_problem {
    size_t struct_size;
    rapt_device device;
    int32_t device_index;
    uint64_t flags; /* 0 or RAPT_CHECK_INDICES */
    int64_t tokens, heads, dim_k, page_count, page_size;
    const int32_t *slots;      /* [tokens] in the device's memory */
    const int64_t *wide_slots; /* in place of `slots` */
    rapt_tensor k;             /* (-, token, head, dim) fp32, fp16, bf16 or the cache's type */
    rapt_tensor k_cache;       /* (page, token, head, dim) of any float type */

    /* The rest is optional. */
    rapt_tensor v, v_cache;
    int64_t dim_v;                    /* with v */
    rapt_tensor k_descale, v_descale; /* (-, -, head, -) fp32: an fp8 cache stores x / descale */
    uint32_t *faults;

    /* (page, token, head, -) fp32 outputs, for an fp8 cache. Each row is also divided by the factor
     * that makes its largest magnitude the type's largest, and the factor is written here. */
    rapt_tensor k_token_descale, v_token_descale;
} rapt_store_problem;

typedef struct rapt_device_info {
    size_t struct_size;
    char name[128];
    char arch[64];      /* "sm_90", "gfx942", or the CPU's instruction set */
    char families[128]; /* the kernel families that can run here, best first, comma-separated */
    char compiler[256]; /* the run-time compiler, or why there is none */
    int64_t processors; /* multiprocessors or CPU threads */
    int64_t memory_bytes;
} rapt_device_info;

typedef struct rapt_plan rapt_plan;

#ifndef RAPT_TYPES_ONLY
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

const char *rapt_version(void);

/* Why this thread's latest failed call failed. Valid until its next failure. */
const char *rapt_last_error(void);

/* Validates, chooses kernels and may compile them. It reads no array, and a tensor's data may be
 * null. A plan is immutable, and any number of threads may run it at once. */
rapt_status rapt_plan_create(const rapt_problem *problem, rapt_pass pass, rapt_plan **plan);
void rapt_plan_destroy(rapt_plan *plan);

/* Bytes of workspace that any run of the plan needs. */
size_t rapt_plan_workspace(const rapt_plan *plan);

/* Bytes of mask_memo that a run needs, if its masks broadcast as the plan's do. With 0, the plan's
 * kernels have no use for a memo, and leave one as it is. */
size_t rapt_plan_mask_memo(const rapt_plan *plan);

/* The chosen kernels' names, separated by spaces. Valid as long as the plan. */
const char *rapt_plan_kernels(const rapt_plan *plan);

/* On a GPU it only enqueues work: it never allocates, compiles or waits, so a CUDA graph can
 * capture it. On the CPU it returns the finished result, and may start Rapt's threads. When it
 * returns RAPT_INVALID_ARGUMENT, nothing has been written. */
rapt_status rapt_run(const rapt_plan *plan, const rapt_problem *problem,
                     const rapt_context *context);

/* Needs no workspace. The first call on each GPU may compile. */
rapt_status rapt_merge(const rapt_merge_problem *problem, const rapt_context *context);

/* Likewise. On a GPU it then only enqueues work, so a CUDA graph can capture it. */
rapt_status rapt_store(const rapt_store_problem *problem, const rapt_context *context);

rapt_status rapt_device_count(rapt_device device, int32_t *count);
rapt_status rapt_device_describe(rapt_device device, int32_t index, rapt_device_info *info);

/* Makes a file of precompiled kernels, from `rapt compile`, available to later plans. */
rapt_status rapt_pack_load(const char *path);

/* Receives a line for each slow event, such as a compilation. Rapt itself never prints. */
void rapt_set_log(void (*log)(void *data, const char *line), void *data);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

/* A contiguous (batch, tokens, heads, dim) tensor. */
static inline rapt_tensor rapt_dense(void *data, rapt_type type, int64_t tokens, int64_t heads,
                                     int64_t dim) {
    rapt_tensor tensor = {data, type, {tokens * heads * dim, heads * dim, dim, 1}};
    return tensor;
}
#endif

#endif
