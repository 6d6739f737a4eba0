/* The kernels before and after backward give each block one entry of the workspace. Four threads
 * share a query, and take eight dims each in turn. */
#ifndef RAPT_BLACKWELL_QUERY_BLOCKS_H
#define RAPT_BLACKWELL_QUERY_BLOCKS_H

#include "gpu/families/blackwell/device/arguments.h"
#include "gpu/families/blackwell/device/eights.h"

#define QUERY_THREADS (BLACKWELL_SIDE_THREADS / BLACKWELL_TILE)

typedef struct own_query {
    int64_t entry;
    int batch, head, token;
    int row;       /* in the entry */
    int first_dim; /* of this thread's */
    bool exists;
} own_query;

RAPT_INLINE own_query find_query(const blackwell_side_arguments *a) {
    const rapt_problem *p = &a->p;
    const int tokens = (int)p->len_q;
    int head = rapt_block() % (uint32_t)p->heads_q, block = rapt_block() / (uint32_t)p->heads_q;
    int batch = padded_block_owner(p, &p->queries, tokens, block, BLACKWELL_TILE);
    rapt_span span = rapt_query_span(p, batch);
    int first = (int)padded_first_block(&p->queries, tokens, batch, span.start, BLACKWELL_TILE);
    int row = rapt_thread() / QUERY_THREADS, query = (block - first) * BLACKWELL_TILE + row;
    return own_query{blackwell_entry(&a->w, head, block),
                     batch,
                     head,
                     span.start + query,
                     row,
                     8 * (rapt_thread() % QUERY_THREADS),
                     query >= 0 && query < span.length};
}

#endif
