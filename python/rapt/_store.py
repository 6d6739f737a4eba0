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
    k_token_descale: Array = None,
    v_token_descale: Array = None,
    faults: Array = None,
    threads: int | None = None,
) -> None:
    """Write token i of `k` and `v`, (tokens, heads, dim), to slot `slots[i]` of the caches.

    A cache is (pages, page size, heads, dim) or (slots, heads, dim). A slot of -1 skips its token.
    An fp8 cache stores the values divided by its descale. Given a token descale, which is shaped as
    the cache without its last axis, each row is scaled to fill fp8's range, and its factor is
    written there. `v` and `v_cache` may both be None, and must be when `k_cache` is uint8, which
    means DeepSeek's rows of 656 or 584 bytes.
    """
    run = _native.store
    if hasattr(k, "requires_grad"):
        run = rapt.torch._store.store  # type: ignore[attr-defined]
    descales = k_descale, v_descale, k_token_descale, v_token_descale
    run(k, v, k_cache, v_cache, slots, *descales, faults, threads)
