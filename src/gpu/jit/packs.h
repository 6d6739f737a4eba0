/* The packs that this process has: the built-in one, RAPT_PACKS, and those of rapt_pack_load. */
#ifndef RAPT_GPU_PACKS_H
#define RAPT_GPU_PACKS_H

#include "gpu/jit/pack_format.h"

/* Starts a line of the log that a user should act on. */
#define RAPT_WARNING "warning: "

/* Loads the built-in pack and RAPT_PACKS, unless that has been done. */
rapt_status rapt_packs_prepare(void);

/* Code that is too new for the driver does not count: an older compiler may still build it. */
bool rapt_packs_have(rapt_digest key, int driver_major);
/* Leaves *binary alone if no pack has it. The code lasts as long as the process. */
rapt_status rapt_packs_code(rapt_digest key, int driver_major, rapt_binary *binary);

/* Whether the pack was made from other kernel sources than this library's. If so, `remark` says
 * that, and how to rebuild it. */
#define RAPT_REMARK_BYTES 1024
bool rapt_pack_is_stale(const rapt_pack *pack, const char *name, char remark[RAPT_REMARK_BYTES]);

/* A remark on a pack that might have been expected to serve the key, or else an empty text. */
void rapt_packs_explain_miss(rapt_digest key, char remark[RAPT_REMARK_BYTES]);

/* Calls `visit` for each pack, the latest first. */
void rapt_packs_visit(void (*visit)(void *data, const char *name, const rapt_pack *pack),
                      void *data);

#endif
