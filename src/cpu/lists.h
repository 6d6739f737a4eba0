/* Lists of keys. A block holds heads of one query, and takes its list a stretch at a time. To the
 * rest of the back end a stretch is the block's columns, and every row sees all of them. */
#ifndef RAPT_CPU_LISTS_H
#define RAPT_CPU_LISTS_H

#include "cpu/block.h"
#include "rules/lists.h"

typedef struct rapt_list_walk {
    const int32_t *list;
    rapt_interval places; /* those that are left */
    rapt_interval seen;   /* the query's band */
} rapt_list_walk;

/* The blocks of a sequence that has this many queries. */
int64_t rapt_list_units(const rapt_problem *p, const rapt_cpu_plan *plan, int queries);
void rapt_list_open(rapt_worker *w, int batch, int64_t unit);

rapt_list_walk rapt_list_start(const rapt_worker *w, rapt_interval places);
/* Makes the next stretch the open block's columns, which lie in one stripe; false at the end. */
bool rapt_list_next(const rapt_worker *w, rapt_list_walk *walk);

/* list_backward.c: dQ, dK and dV, and the floats of workspace that they need. */
void rapt_list_backward(const rapt_cpu_run *run);
int64_t rapt_list_backward_floats(const rapt_problem *p, const rapt_cpu_plan *plan);

#endif
