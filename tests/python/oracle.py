"""Attention in float64 with every option of Rapt, and the accuracy that Rapt promises.

    reference = oracle.Reference(q, k, v, d_out, causal=True)   # rapt.attention's keywords
    reference.check(out=out, lse=lse, d_q=q.grad, d_k=k.grad, d_v=v.grad)

It is plain PyTorch on the tensors' device, and shares no code with the library.
"""

import math
from types import SimpleNamespace

import numpy as np
import torch

import fp8_rows
import oracle_dropout

FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
INF = math.inf

SEQUENCE_FIELDS = ("offsets", "starts", "lengths", "length_sums", "position", "positions")
MEANINGFUL = (
    *(f"{side}_{field}" for side in "qk" for field in SEQUENCE_FIELDS),
    *("causal", "align", "window", "chunk", "mask", "block_mask", "block_size", "draft_mask"),
    *("key_indices", "key_block"),
    *("scale", "softcap", "bias", "alibi_slopes", "sinks", "qv"),
    *("score_mod", "mask_mod", "captured"),  # the first two as functions.Written
    *("q_descale", "k_descale", "v_descale", "k_token_descale", "v_token_descale"),
    *("dropout", "seed", "offset", "first_batch", "first_head", "shard_origin"),
    *("page_table", "cache_index", "k_new", "v_new", "new_offsets", "new_lengths"),
    *("rotary_cos", "rotary_sin", "rotary_positions", "rotary_interleaved", "rotary_fixed_query"),
)
# These choose how a result is computed or stored, never what it is.
NEUTRAL = (
    *("max_q_length", "max_k_length", "out_dtype", "deterministic", "invariant", "splits"),
    *("fast_accumulate", "reserved_sms", "threads", "faults", "kernels", "any_layout"),
    *("shared_prefix", "join_d_v"),
)


def parse(options):
    unknown = set(options) - {*MEANINGFUL, *NEUTRAL}
    if unknown:
        raise TypeError(f"the oracle does not know {sorted(unknown)}")
    return SimpleNamespace(**{name: options.get(name) for name in MEANINGFUL})


def integers(values):
    return None if values is None else np.array(values.tolist(), dtype=np.int64)


class Tokens:
    """One side's sequences. `index` and `valid` are (batch, longest sequence)."""

    def __init__(self, o, side, batch, size, device, appended=0):
        def given(field):
            return integers(getattr(o, f"{side}_{field}", None))

        offsets, starts, sums = given("offsets"), given("starts"), given("length_sums")
        self.start = np.zeros(batch, np.int64) if offsets is None else offsets[:-1]
        end = size if offsets is None else offsets[1:]
        if starts is not None:
            self.start = self.start + starts
        lengths = given("lengths") if sums is None else np.diff(sums)
        self.old_length = end - self.start if lengths is None else lengths
        self.length = self.old_length + appended
        assert (self.old_length >= 0).all() and (self.start + self.length <= end).all(), side
        self.position = np.full(batch, getattr(o, f"{side}_position", None) or 0)
        if given("positions") is not None:
            self.position = self.position + given("positions")

        self.whole = offsets is None and bool((self.length == size).all())
        self.longest = size if self.whole else int(self.length.max(initial=0))
        steps = np.arange(self.longest)
        valid = steps < self.length[:, None]
        self.size, self.device = size, device
        self.valid = self.tensor(valid)
        self.index = self.tensor(np.where(valid, self.start[:, None] + steps, 0))
        self.coordinate = self.tensor(self.position[:, None] + steps)
        self.sequence = torch.arange(batch, device=device)[:, None].expand(self.index.shape)
        self.inside = tuple(self.tensor(axis) for axis in valid.nonzero())

    def tensor(self, array):
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device, non_blocking=True)

    def gather(self, x, place=None):
        """x as (batch, longest, heads, ...), with zeros past each sequence's end."""
        if place is None:
            if x.dim() == 4 and self.whole:
                return x
            place = (self.index,) if x.dim() == 3 else (self.sequence, self.index)
        return torch.where(self.valid[:, :, None, None], x[place], 0)

    def scatter(self, x, packed, fill):
        """The inverse of gather, with `fill` for tokens in no sequence."""
        if self.whole and not packed:
            return x
        place = (self.sequence[self.inside], self.index[self.inside])[packed:]
        shape = (len(x), self.size, *x.shape[2:])[packed:]
        return x.new_full(shape, fill).index_put(place, x[self.inside])


def count_sequences(q, k, o):
    for offsets in (o.q_offsets, o.k_offsets):
        if offsets is not None:
            return len(offsets) - 1
    return len(q) if q.dim() == 4 else 1


def per_head(x, batch, heads, dtype):
    """A value for each head or each (batch, head), as (batch, 1, heads, 1)."""
    return torch.as_tensor(x).to(dtype).expand(batch, heads)[:, None, :, None]


class Problem:
    """Where everything lies and which scores count: all that does not depend on precision."""

    def __init__(self, q, k, v, options):
        self.o = o = parse(options)
        self.has_fp8_rows = k.dtype == torch.uint8
        if self.has_fp8_rows:
            k = fp8_rows.unpack(k)
            v = k[..., : fp8_rows.VALUE_DIM]
        self.device, self.packed = q.device, q.dim() == 3
        self.batch = batch = count_sequences(q, k, o)
        self.heads, self.kv_heads = q.shape[-2], k.shape[-2]
        self.queries = Tokens(o, "q", batch, q.shape[-3], q.device)
        self.new = None if o.k_new is None else Tokens(o, "new", batch, o.k_new.shape[-3], q.device)
        capacity = k.shape[-3] * (1 if o.page_table is None else o.page_table.shape[1])
        self.keys = Tokens(o, "k", batch, capacity, q.device, self.new.length if self.new else 0)
        self.page_size = k.shape[-3]
        self.key_place = self.place(self.keys, self.keys.index)
        self.k, self.v = (k, v) if self.new is None else self.append(k, v)
        dim = q.shape[-1] + (0 if o.qv is None else v.shape[-1])
        self.scale = dim**-0.5 if o.scale is None else o.scale

        shift = (self.keys.length - self.queries.length) * (o.align != "top_left")
        p = (self.queries.coordinate + self.keys.tensor(shift)[:, None])[:, None, :, None]
        j = self.keys.coordinate[:, None, None, :]
        self.distance, self.p, self.j = j - p, p, j
        self.listings = None if o.key_indices is None else self.count_listings()
        self.visible = self.visibility(p, j)
        self.kept = self.dropout_keeps() if o.dropout else None

    def place(self, tokens, index):
        """Indices into a cache's first two axes; None if it is a plain tensor."""
        o = self.o
        if o.cache_index is None and o.page_table is None:
            return None
        entry = tokens.sequence
        if o.cache_index is not None:
            entry = o.cache_index.to(self.device).long()[entry]
        if o.page_table is None:
            return entry, index
        page = o.page_table.to(self.device).long()[entry, index // self.page_size]
        return torch.where(tokens.valid, page, 0), index % self.page_size

    def rotate(self, x, tokens, fixed=False):
        o = self.o
        if o.rotary_cos is None:
            return x
        first = integers(o.rotary_positions)
        first = self.keys.start + self.keys.old_length if first is None else first
        rows = tokens.tensor(first[:, None] + np.arange(tokens.longest) * (not fixed))
        rows = torch.where(tokens.valid, rows, 0)
        cos, sin = (table.to(x.dtype)[rows][:, :, None] for table in (o.rotary_cos, o.rotary_sin))
        half = cos.shape[-1]
        if o.rotary_interleaved:
            a, b = x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2]
        else:
            a, b = x[..., :half], x[..., half : 2 * half]
        pairs = torch.stack(
            (a * cos - b * sin, a * sin + b * cos), -1 if o.rotary_interleaved else -2
        )
        return torch.cat((pairs.flatten(-2), x[..., 2 * half :]), -1)

    def append(self, k, v):
        """Copies of the caches with the new tokens written."""
        o, new = self.o, self.new
        index = (self.keys.start + self.keys.old_length)[:, None] + np.arange(new.longest)
        index = torch.where(new.valid, new.tensor(index), 0)
        place = self.place(new, index) or (new.sequence, index)[4 - k.dim() :]
        place = tuple(axis[new.inside] for axis in place)

        def store(cache, x, descale):
            if descale is not None:
                x = x / per_head(descale, self.batch, self.kv_heads, x.dtype)
            if cache.dtype in FP8:
                x = x.clamp(-torch.finfo(cache.dtype).max, torch.finfo(cache.dtype).max)
            return cache.double().index_put(place, x[new.inside]).to(cache.dtype)

        k_new = self.rotate(new.gather(o.k_new.double()), new)
        return store(k, k_new, o.k_descale), store(v, new.gather(o.v_new.double()), o.v_descale)

    def per_score(self, x, block=(1, 1)):
        """A tensor over the token axes, as one over each sequence's (heads, rows, columns)."""
        x = x.reshape((1,) * (4 - x.dim()) + x.shape)
        indices = (
            torch.arange(self.batch, device=self.device)[:, None, None, None],
            torch.arange(self.heads, device=self.device)[:, None, None],
            self.queries.index[:, None, :, None] // block[0],
            self.keys.index[:, None, None, :] // block[1],
        )
        zero = torch.zeros((1, 1, 1, 1), dtype=torch.long, device=self.device)
        return x[tuple(zero if size == 1 else i for size, i in zip(x.shape, indices, strict=True))]

    def over_tokens(self, x):
        """The inverse of per_score, with zeros elsewhere."""
        index = self.keys.index[:, None, None, :].expand(x.shape)
        wide = x.new_zeros((*x.shape[:3], self.keys.size)).scatter_add(3, index, x)
        return self.queries.scatter(wide.transpose(1, 2), self.packed, 0).transpose(-3, -2)

    def arguments(self, score=None, tensors=None):
        """What a function's meaning is given. `reads` lists the floats that it reads."""
        c = SimpleNamespace(
            **(self.o.captured or {}), score=score, q_idx=self.p, kv_idx=self.j, reads=[]
        )
        c.b = torch.arange(self.batch, device=self.device)[:, None, None, None]
        c.h = torch.arange(self.heads, device=self.device)[:, None, None]

        def read(name, *indices):
            x = (tensors or {}).get(f"captured_{name}", getattr(c, name)).to(self.device)[indices]
            if x.is_floating_point():
                x = x.to(score.dtype).expand(score.shape)
                c.reads.append((f"captured_{name}", x))
            return x

        c.read = read
        return c

    def visibility(self, p, j):
        o = self.o
        seen = self.queries.valid[:, None, :, None] & self.keys.valid[:, None, None, :]
        left, right = o.window or (None, None)
        if o.causal:
            seen = seen & (j <= p)
        if left is not None:
            seen = seen & (self.distance >= -left)
        if right is not None:
            seen = seen & (self.distance <= right)
        if o.chunk:
            seen = seen & (p // o.chunk == j // o.chunk)
        if o.mask is not None:
            seen = seen & self.per_score(o.mask)
        if o.block_mask is not None:
            size = (o.block_size,) * 2 if isinstance(o.block_size, int) else o.block_size
            seen = seen & self.per_score(o.block_mask, size)
        if o.mask_mod is not None:
            seen = seen & o.mask_mod.meaning(self.arguments())
        if o.draft_mask is not None:
            seen = seen & self.draft_keeps()
        return seen if self.listings is None else seen & (self.listings > 0)

    def count_listings(self):
        """How often each row lists each key."""
        lists = self.queries.gather(self.o.key_indices.to(self.device).long())
        blocks = torch.arange(self.keys.longest, device=self.device) // (self.o.key_block or 1)
        spare = self.keys.longest
        lists = torch.where((lists < 0) | (lists > spare), spare, lists)
        counts = lists.new_zeros((*lists.shape[:3], spare + 1))
        return self.by_head(counts.scatter_add(3, lists, torch.ones_like(lists))[..., blocks])

    def draft_keeps(self):
        """Pads each row with a true element at each end, for the keys that it does not cover."""
        queries, keys = self.queries, self.keys
        mask = self.o.draft_mask.expand(self.batch, queries.size, -1)
        rows = mask[torch.arange(self.batch, device=self.device)[:, None], queries.index]
        first = keys.valid.sum(1, keepdim=True) - queries.valid.sum(1, keepdim=True)
        draft = torch.arange(keys.longest, device=self.device) - first
        index = (draft + 1).clamp(0, mask.shape[-1] + 1)[:, None].expand(-1, queries.longest, -1)
        return torch.nn.functional.pad(rows, (1, 1), value=True).gather(2, index)[:, None]

    def dropout_keeps(self):
        o, queries, keys = self.o, self.queries, self.keys
        kept = np.zeros((self.batch, self.heads, queries.longest, keys.longest), bool)
        origin = (0, 0) if o.shard_origin is None else o.shard_origin.tolist()
        for b in range(self.batch):
            kept[b] = oracle_dropout.keeps(
                o.dropout,
                int(o.seed),
                0 if o.offset is None else int(o.offset),
                (o.first_batch or 0) + origin[0] + b,
                (o.first_head or 0) + origin[1] + np.arange(self.heads),
                queries.position[b] + np.arange(queries.longest),
                keys.position[b] + np.arange(keys.longest),
            )
        return keys.tensor(kept)

    def by_head(self, x, descale=None):
        """(batch, tokens, any heads, dim) as (batch, query heads, tokens, dim), descaled."""
        x = x.repeat_interleave(self.heads // x.shape[2], 2, output_size=self.heads)
        if descale is not None:
            factor = per_head(descale, self.batch, self.kv_heads, x.dtype)
            x = x * factor.repeat_interleave(self.heads // self.kv_heads, 2)
        return x.transpose(1, 2)

    def by_token(self, x, fill=0):
        return self.queries.scatter(x.transpose(1, 2), self.packed, fill)

    def attend(self, q, k, v, bias, sinks, storage=None, captured=None):
        """Unfused attention in q's type, rounding each step and its gradient to `storage`."""
        o, queries = self.o, self.queries

        def stored(x):
            return x if storage is None else x.to(storage).to(x.dtype)

        t = SimpleNamespace(bias=None, sinks=None, extra=0, function=None)
        t.q = stored(self.rotate(queries.gather(q), queries, o.rotary_fixed_query))
        t.q = self.by_head(t.q, o.q_descale)
        if o.k_token_descale is not None:
            k, v = k * o.k_token_descale[..., None], v * o.v_token_descale[..., None]
        if self.has_fp8_rows:
            k, v = stored(k), stored(v)
        t.k = self.by_head(self.keys.gather(k, self.key_place), o.k_descale)
        t.v = self.by_head(self.keys.gather(v, self.key_place), o.v_descale)
        s = t.q @ t.k.mT
        if o.qv is not None:
            t.qv = self.by_head(queries.gather(o.qv.to(q.dtype)), o.q_descale)
            s = s + t.qv @ t.v.mT
        s = stored(s * self.scale)
        if o.softcap:
            s = stored(o.softcap * torch.tanh(s / o.softcap))
        if bias is not None:
            t.bias = torch.where(self.visible, self.per_score(bias), 0)
            s, t.extra = stored(s + t.bias), t.bias.detach().abs()
        if o.alibi_slopes is not None:
            slopes = per_head(o.alibi_slopes, self.batch, self.heads, q.dtype).transpose(1, 2)
            penalty = slopes * self.distance.abs()
            s, t.extra = stored(s - penalty), t.extra + penalty.abs()
        if o.score_mod is not None:
            hidden = s == -INF
            t.function = self.arguments(torch.where(hidden, 0, s), captured)
            t.modified = o.score_mod.meaning(t.function)
            s = torch.where(hidden, -INF, stored(t.modified))
            # Each of a function's operations rounds a value of about these sizes.
            t.extra = t.extra + 8 * (t.function.score.abs() + t.modified.abs() + 1).detach()
        t.scores = torch.where(self.visible, s, -INF)

        sink = s.new_full((*s.shape[:3], 1), -INF)
        if sinks is not None:
            t.sinks = per_head(sinks, self.batch, self.heads, q.dtype).transpose(1, 2)
            sink = t.sinks.expand(sink.shape)
        repeats = 0 if self.listings is None else self.listings.clamp(min=1).to(s.dtype).log()
        logits = torch.cat((t.scores + repeats, sink), -1)
        top = logits.detach().amax(-1, keepdim=True)
        empty = top == -INF
        weights = torch.exp(logits - torch.where(empty, 0, top))
        total = torch.where(empty, 1, weights.sum(-1, keepdim=True))
        t.lse = top + total.log()
        shares = stored(weights / total)
        t.probs, t.sink_share = shares[..., :-1], shares[..., -1:]
        t.gain = 1
        if o.dropout:
            probability = float(np.float32(o.dropout))
            t.gain = self.kept.to(q.dtype) * (1 / (1 - probability) if probability < 1 else 0)
        t.out = stored(stored(t.probs * t.gain) @ t.v)
        return t


def attention(q, k, v, *, return_lse=False, **options):
    """rapt.attention in float64, with autograd. It leaves caches unchanged."""
    problem = Problem(q, k, v, options)
    inputs = (q, problem.k, problem.v, options.get("bias"), options.get("sinks"))
    t = problem.attend(*(None if x is None else x.double() for x in inputs))
    out = problem.by_token(t.out)
    return (out, problem.by_token(t.lse, -INF)[..., 0]) if return_lse else out


def rounding(dtype):
    """The relative error of one rounding; fp32 sums get a whole last place."""
    return torch.finfo(dtype).eps / (1 if dtype == torch.float32 else 2)


def finite(x):
    return torch.nan_to_num(x, 0, 0, 0)


def largest(x, axes):
    """amax, with -inf for no elements."""
    return x.amax(axes) if x.numel() else x.sum(axes) - INF


class Reference:
    """One call's exact results, as attributes, and how far Rapt's may be from them.

    An element may be off by twice the largest error of unfused attention in the same type, plus
    one rounding of the terms that were summed into it. Where every term is zero it must be exact.
    Make the reference before a call that appends to its cache; `k` and `v` are the caches after.
    """

    def __init__(self, q, k, v, d_out=None, d_lse=None, **options):
        self.problem = problem = Problem(q, k, v, options)
        self.dtype, self.d_out, self.d_lse = q.dtype, d_out, d_lse
        self.backward = d_out is not None
        self.inputs = {"q": q, "k": problem.k, "v": problem.v}
        self.inputs |= {x: options[x] for x in ("bias", "sinks") if options.get(x) is not None}
        for name, x in (options.get("captured") or {}).items():
            if torch.is_tensor(x) and x.is_floating_point():
                self.inputs[f"captured_{name}"] = x.to(q.device)
        with torch.set_grad_enabled(self.backward):
            storage = torch.bfloat16 if q.dtype in FP8 else q.dtype
            self.unfused, _, _ = self.evaluate(torch.float32, storage)
            self.exact, self.steps, leaves = self.evaluate(torch.float64, None)
        with torch.no_grad():
            self.slack = self.roundings(self.steps, leaves)

    def evaluate(self, dtype, storage):
        problem = self.problem
        leaves = {
            name: x.detach().to(dtype).requires_grad_(self.backward)
            for name, x in self.inputs.items()
        }
        t = problem.attend(
            *(leaves.get(x) for x in ("q", "k", "v", "bias", "sinks")), storage, leaves
        )
        results = {"out": problem.by_token(t.out), "lse": problem.by_token(t.lse, -INF)[..., 0]}
        if self.backward:
            t.d_out = problem.by_head(problem.queries.gather(self.d_out.detach().to(dtype)))
            t.d_lse = torch.zeros_like(t.lse)
            if self.d_lse is not None:
                d_lse = self.d_lse.detach().to(dtype)[..., None]
                t.d_lse = problem.by_head(problem.queries.gather(d_lse))
            gradients = torch.autograd.grad(
                (t.out, t.lse), tuple(leaves.values()), (t.d_out, t.d_lse), retain_graph=True
            )
            for (name, x), gradient in zip(self.inputs.items(), gradients, strict=True):
                results[f"d_{name}"] = gradient if storage is None else gradient.to(x.dtype)
        return {name: x.detach() for name, x in results.items()}, t, leaves

    def steepness(self, t):
        """How much score_mod may magnify an error in its score."""
        if t.function is None:
            return 1
        with torch.enable_grad():
            score = t.function.score.detach().requires_grad_()
            modified = self.problem.o.score_mod.meaning(self.problem.arguments(score))
            return torch.autograd.grad(modified.sum(), score)[0].abs().clamp(min=1)

    def roundings(self, t, leaves):
        """For each result, one rounding of each sum on the way to it."""
        problem, o = self.problem, self.problem.o
        unit, single = rounding(self.dtype), rounding(torch.float32)
        q, k, v, scale = t.q.abs(), t.k.abs(), t.v.abs(), abs(problem.scale)
        products = scale * (q @ k.mT + (0 if o.qv is None else t.qv.abs() @ v.mT))
        # Rotated queries are stored rounded, and fp8 tensor cores keep about 13 bits of a sum.
        product_unit = 2**-12 if self.dtype in FP8 else single
        product_unit = product_unit if o.rotary_cos is None else max(unit, product_unit)
        steepness = self.steepness(t)
        score = product_unit * products * steepness + single * (t.extra + t.lse.abs() + 1)
        score = torch.where(t.probs > 0, finite(score), 0)
        lse = (t.probs * score).sum(-1, keepdim=True) + single * finite(t.lse).abs()
        probs = t.probs * (unit + score)
        slack = {
            "out": problem.by_token((probs * t.gain) @ v),
            "lse": problem.by_token(lse + min(unit, 2**-8))[..., 0],
            "max_logit": largest(score, (2, 3)).clamp(min=0),
            "probs": t.probs * (score + lse + min(unit, 2**-8)),
        }
        if not self.backward:
            return slack

        d_out = t.d_out.abs()
        delta = (d_out * ((t.probs * t.gain) @ v if unit == single else t.out.abs())).sum(-1, True)
        delta = delta + t.d_lse.abs()
        d_score = probs * ((t.d_out @ t.v.mT * t.gain).abs() + delta)
        terms = {
            "q": (t.q, scale * d_score * steepness @ k),
            "k": (t.k, scale * (d_score * steepness).mT @ q),
            "v": (t.v, (probs * t.gain).mT @ d_out),
            "bias": (t.bias, d_score),
            "sinks": (t.sinks, t.sink_share * delta * (unit + lse)),
        }
        for name, read in t.function.reads if t.function else ():
            partial = torch.autograd.grad(t.modified, read, torch.ones_like(d_score), True)[0]
            size = torch.autograd.grad(read, leaves[name], d_score * partial.abs(), True)[0]
            slack[f"d_{name}"] = slack.get(f"d_{name}", 0) + size
        for name in leaves.keys() & terms:
            leaf = leaves[name]
            step, size = terms[name]
            # Autograd carries each size back through the gathers and broadcasts.
            size = size.sum_to_size(step.shape)
            slack[f"d_{name}"] = torch.autograd.grad(step, leaf, size, retain_graph=True)[0].abs()
        return slack

    def __getattr__(self, name):
        problem, t = self.problem, self.steps
        if name in self.exact:
            return self.exact[name]
        if name in ("k", "v"):
            return self.inputs[name].double()
        if name == "max_logit":
            return largest(t.scores.detach(), (2, 3))
        if name == "probs":
            return problem.over_tokens(t.probs.detach())
        if name == "dropout_mask":
            kept = problem.visible if problem.kept is None else problem.visible & problem.kept
            return problem.over_tokens(kept.expand(t.probs.shape).double())
        raise AttributeError(name)

    def bound(self, name, dtype):
        """The largest error allowed in each element of a result that is stored as `dtype`."""
        exact, problem = getattr(self, name), self.problem
        if name == "dropout_mask":  # only the scores that count are specified
            seen = problem.over_tokens(problem.visible.expand(self.steps.probs.shape).double())
            return 1 - seen
        least = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
        if name in ("k", "v"):
            if problem.o.rotary_cos is None and dtype not in FP8:
                return torch.zeros_like(exact)
            cancellation = 4 * rounding(torch.float32) * finite(exact).abs().amax(-1, True)
            return torch.finfo(dtype).eps * finite(exact).abs() + cancellation + least
        slack = finite(self.slack[name])
        if name == "probs":
            return 2 * problem.over_tokens(slack + 1e-37 * (slack > 0))
        if name in ("lse", "max_logit"):  # unfused attention rounds scores, which Rapt may not
            return 2 * slack
        unfused = finite(self.unfused[name].double() - exact).abs()
        unfused = unfused.max() if unfused.numel() else 0
        stored = rounding(dtype) * exact.abs() if rounding(dtype) > rounding(self.dtype) else 0
        has_terms = (slack > 0) | (exact != 0)  # the slack underflows first
        return torch.where(has_terms, 2 * unfused + slack + stored + max(least, 1e-37), 0)

    def excess(self, name, got):
        """Each element's error over its bound, so 1 at most when right. It does not synchronise."""
        exact, bound = getattr(self, name), self.bound(name, got.dtype)
        if name == "max_logit" and got.dim() == 1:
            exact, bound = largest(exact, 0), largest(bound, 0)
        assert got.shape == exact.shape, f"{name} is {tuple(got.shape)}, not {tuple(exact.shape)}"
        got = got.detach().to(exact.device).double()
        same = (got == exact) | (got.isnan() & exact.isnan())
        return torch.where(same, 0, torch.nan_to_num((got - exact).abs() / bound, INF, INF))

    def fault(self, name, got):
        """None, or one line that says how far off a result is, and where."""
        excess = self.excess(name, got)
        wrong = (excess > 1).nonzero()
        if not len(wrong):
            return None
        at = [int(i) for i in np.unravel_index(int(excess.argmax()), excess.shape)]
        exact = getattr(self, name)
        exact = exact if exact.dim() == got.dim() else exact.amax(0)
        ends = zip(wrong.amin(0).tolist(), wrong.amax(0).tolist(), strict=True)
        value, right, times = (float(x.detach()[tuple(at)].double()) for x in (got, exact, excess))
        return (
            f"{name}{at} = {value:.5g}, not {right:.5g} ({times:.3g}x bound); {len(wrong)} wrong "
            f"in [{', '.join(f'{low}:{high + 1}' for low, high in ends)}] of {list(got.shape)}"
        )

    def check(self, **results):
        """Takes any of out, lse, max_logit, probs, dropout_mask, k, v, d_q, d_k, d_v, d_bias and
        d_sinks. Each must be a tensor."""
        faults = [self.fault(name, torch.as_tensor(got)) for name, got in results.items()]
        assert not any(faults), " | ".join(filter(None, faults))


def relative_rms(got, exact):
    return float((got.to(exact.device).double() - exact).norm() / exact.norm())
