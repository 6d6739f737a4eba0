"""The calls that an engine's attention layer makes of Rapt. Nothing here imports an engine.

No call waits for the device or reads a length on the host, so all can be captured in a graph.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

import rapt

# A query moved this far sees all of its sequence, even under a causal mask.
_PAST_EVERY_KEY = 1 << 27
# A sequence's last query has the position lengths[b] - 1, and the row offsets[b + 1] - 1.
_CAUSAL_OR_IN_SPAN = "kv_idx <= max(q_idx, ends[offsets[b + 1] - lengths[b] + q_idx])"


@dataclass
class Step:
    """One forward pass over a batch. The names are vLLM's, whose other parts read and set them.

    A graph's padding is sequences without queries, and rows after the last offset.
    """

    query_start_loc: Tensor
    seq_lens: Tensor  # with the new tokens, which are stored before attention
    block_table: Tensor
    max_query_len: int
    max_seq_len: int
    num_actual_tokens: int | None = None  # the rows of q that count, if not all
    causal: bool | Tensor = True  # or 1 or 0 for each sequence
    slot_mapping: Tensor | None = None
    table_rows: Tensor | None = None  # each sequence's row of a table that holds all requests
    context_lens: Tensor | None = None  # this rank's share of the earlier tokens
    shared_prefix: int = 0  # keys that the sequences are expected to begin with alike
    # A span is a run of tokens that all see each other, as an image's do.
    span_ends: Tensor | None = None  # for each row, its span's last position, or -1
    longest_span: int = 0


class Cache(NamedTuple):
    """(pages, page size, KV heads, dim) views, with their factors if they are fp8."""

    k: Tensor
    v: Tensor
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None

    @staticmethod
    def side_by_side(rows: Tensor, dim: int, k_scale: Tensor, v_scale: Tensor) -> Cache:
        """From vLLM's (pages, KV heads, page size, K then V). It has scales for any type."""
        k, v = rows.transpose(1, 2).tensor_split([dim], -1)
        return Cache(k, v, k_scale, v_scale) if rows.element_size() == 1 else Cache(k, v)

    def store(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        """k and v may have more rows than there are slots. A slot of -1 is skipped."""
        factors: dict[str, Any] = {"k_descale": self.k_descale, "v_descale": self.v_descale}
        rapt.store(k[: len(slots)], v[: len(slots)], self.k, self.v, slots, **factors)


class Group(Protocol):
    """The ranks that share out each sequence's cached tokens."""

    rank_in_group: int

    def all_gather(self, part: Tensor, dim: int) -> Tensor: ...
    def reduce_scatter(self, whole: Tensor, dim: int) -> Tensor: ...


def _coarse(length: int) -> int:
    """A bound that rarely changes, so that steps share their plans."""
    return 1 << max(length - 1, 0).bit_length()


@dataclass
class Layer:
    scale: float
    reach: int | None = None  # how many keys a query sees on each side, beside its own
    chunk: int | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    invariant: bool = False

    def _options(self, step: Step, causal: bool | Tensor) -> dict[str, Any]:
        options: dict[str, Any] = {
            "scale": self.scale,
            "softcap": self.softcap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
            "invariant": self.invariant,
            "chunk": self.chunk,
            "causal": causal,
            "q_offsets": step.query_start_loc,
            "max_q_length": step.max_query_len,
        }
        if isinstance(causal, Tensor):
            self.refuse_positions("a causal flag for each sequence")
            options["causal"] = True
            options["q_positions"] = (causal == 0).to(torch.int32) * _PAST_EVERY_KEY
        elif self.reach is not None:
            options["window"] = (self.reach, None if causal else self.reach)
        return options

    def refuse_positions(self, feature: str) -> None:
        """For a feature under which Rapt does not know the tokens' true positions."""
        if not (self.reach is None and self.chunk is None and self.alibi_slopes is None):
            raise rapt.UnsupportedError(f"Rapt cannot combine {feature} with a window or ALiBi")

    def _among_new(self, step: Step, causal: bool | Tensor) -> dict[str, Any]:
        keys = {"k_offsets": step.query_start_loc, "max_k_length": step.max_query_len}
        return self._options(step, causal) | keys

    def _over_cache(self, step: Step, causal: bool | Tensor, cache: Cache) -> dict[str, Any]:
        return self._options(step, causal) | {
            "k_lengths": step.seq_lens,
            "page_table": step.block_table,
            "cache_index": step.table_rows,
            "max_k_length": _coarse(step.max_seq_len),
            "shared_prefix": step.shared_prefix,
            "k_descale": cache.k_descale,
            "v_descale": cache.v_descale,
        }

    def attend(
        self, q: Tensor, cache: Cache, step: Step, out: Tensor, key_indices: Tensor | None = None
    ) -> None:
        options = self._over_cache(step, step.causal, cache)
        rapt.forward(q, cache.k, cache.v, out=out, key_indices=key_indices, **options)

    def attend_in_spans(
        self, q: Tensor, cache: Cache, step: Step, out: Tensor, window_cuts_spans: bool
    ) -> None:
        """A query also sees the later keys of its span. The earlier ones lie in its window."""
        if step.causal is not True or step.context_lens is not None:
            raise rapt.UnsupportedError(
                "Rapt takes spans only in a causal step, on one rank's cache"
            )
        if self.reach is not None and step.longest_span > self.reach + 1 and not window_cuts_spans:
            raise rapt.UnsupportedError(f"a span of {step.longest_span} tokens exceeds the window")
        options = self._over_cache(step, True, cache)
        if step.span_ends is not None:
            rows = {
                "ends": step.span_ends,
                "offsets": step.query_start_loc,
                "lengths": step.seq_lens,
            }
            options |= {"causal": False, "mask_mod": _CAUSAL_OR_IN_SPAN, "captured": rows}
        rapt.forward(q, cache.k, cache.v, out=out, **options)

    def encode(self, q: Tensor, k: Tensor, v: Tensor, step: Step, out: Tensor) -> None:
        """Attention in both directions, with no cache."""
        rapt.forward(q, k, v, out=out, **self._among_new(step, causal=False))

    def attend_across(
        self, group: Group, q: Tensor, k: Tensor, v: Tensor, cache: Cache, step: Step, out: Tensor
    ) -> None:
        """Context parallelism. Each rank takes all ranks' heads over its share of the earlier
        tokens, and its own heads over the new ones. The results are joined by their LSEs."""
        self.refuse_positions("context parallelism")
        if self.invariant:  # which keys are new depends on how the batch cut the prompt
            raise rapt.UnsupportedError("Rapt's context parallelism is not batch-invariant")
        options = self._over_cache(step, False, cache)
        options |= {"k_lengths": step.context_lens, "sinks": None, "out_dtype": torch.float32}
        every_head = group.all_gather(q.contiguous(), 1)
        share = rapt.forward(every_head, cache.k, cache.v, lse=True, **options)
        earlier_lse = group.all_gather(share.lse[None].contiguous(), 0).logsumexp(0)
        weights = (share.lse - earlier_lse).exp().nan_to_num(0.0)  # no rank may have a key
        earlier = group.reduce_scatter(share.out * weights[..., None], 1)
        own_lse = earlier_lse.split(q.shape[1], 1)[group.rank_in_group]
        options = self._among_new(step, step.causal)
        new = rapt.forward(q, k, v, lse=True, out_dtype=torch.float32, **options)
        rapt.merge([earlier, new.out], [own_lse, new.lse], out=out)
