/* A call as bytes that hold no address, so that a compiled program can carry it, also into another
 * process. Each array is known by its number in a list of buffers. */
#ifndef RAPT_NATIVE_FROZEN_H
#define RAPT_NATIVE_FROZEN_H

#include "native.h"

/* `names` is a tuple with each buffer's keyword. If it lacks v, then v is k. It changes `c`. */
PyObject *call_freeze(call *c, rapt_pass pass, PyObject *names);

/* The rest need no GIL, and set no exception. */

/* Fills in `c`, whose texts then point into `bytes`. Its arrays get addresses that are distinct and
 * aligned, and good only for planning. False if this build did not write the bytes. */
bool call_thaw(const char *bytes, size_t size, call *c, rapt_pass *pass);
/* Gives a thawed call's arrays their addresses. False if there are too few. */
bool call_link(call *c, void *const *buffers, int64_t count);

#endif
