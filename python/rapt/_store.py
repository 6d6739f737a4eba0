"""The store by slot, with which an engine fills its cache before it calls attention."""

import rapt
from rapt import _native
from rapt._types import Array


def store(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    k_descale: Array = None,
    v_descale: Array = None,
    faults: Array = None,
    threads: int | None = None,
) -> None:
    """Write token i of `k` and `v`, (tokens, heads, dim), to slot `slots[i]` of the caches.

    A cache is (pages, page size, heads, dim) or (slots, heads, dim). A slot of -1 skips its token.
    An fp8 cache stores the values divided by its descale. `v` and `v_cache` may both be None.
    """
    run = _native.store
    if hasattr(k, "requires_grad"):
        run = rapt.torch._store.store  # type: ignore[attr-defined]
    run(k, v, k_cache, v_cache, slots, k_descale, v_descale, faults, threads)
