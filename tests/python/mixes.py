"""Seeded problems that mix the options. A suite and a seed always give the same problem.

Choices that may select another kernel come from a short list of configurations that holds every
pair of them, so hundreds of mixes compile only dozens of kernels. The rest are drawn freely.
"""

import functools
import itertools
import random
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

import functions
import oracle
from guarded import LAYOUTS, Call, laid_out
from samples import BF16, E4M3, F16, F32, INF, NAN, int32

TYPES = {"bf16": BF16, "fp16": F16, "fp32": F32, "fp8": E4M3, "fp8 cache": BF16}
SWITCH = (False, True)
SCORE_STEPS = dict.fromkeys(("softcap", "bias", "mask", "block_mask", "alibi", "dropout"), SWITCH)
BANDS_AND_HEADS = {
    "causal": SWITCH,
    "align": ("bottom_right", "top_left"),
    "window": (None, None, None, "left", "right", "both"),
    "chunk": (False, False, True),
    "positions": SWITCH,
    "heads": ("equal", "grouped", "one"),
    "scale": SWITCH,
    "peaked": SWITCH,
    "probs": SWITCH,
}
TRAINING = {
    "type": ("bf16", "fp16", "fp32"),
    "dims": ((64, 64), (128, 128), (256, 256), (72, 72), (192, 128), (13, 31), (509, 512)),
    **SCORE_STEPS,
    **dict.fromkeys(("fp32_results", "deterministic", "misaligned", "sinks", "max_logit"), SWITCH),
    "gradients": ("all", "some"),
}
TRAINING_FREE = {
    **BANDS_AND_HEADS,
    "lengths": ("whole", "packed", "padded", "starts", "sums", "packed queries"),
    "d_lse": SWITCH,
    "saved": ("stats", "lse"),
}
SERVING = {
    "type": ("bf16", "fp16", "fp8", "fp8 cache"),
    "dims": ((64, 64), (128, 128), (64, 256)),
    "cache": ("dense", "paged"),
    "queries": ("few", "many"),
    **dict.fromkeys(("softcap", "alibi", "qv", "sinks", "max_logit", "drafts"), SWITCH),
    "mode": (None, "invariant", "splits"),
}
SERVING_FREE = {
    **BANDS_AND_HEADS,
    "append": (None, "plain", "rotary"),
    "cache_index": SWITCH,
    "left_padding": (False, False, True),
    "packed": SWITCH,
    "token_descales": (False, False, True),
}


def pairs(choices):
    return set(itertools.combinations(choices.items(), 2))


def all_pairs(factors):
    return {
        ((a, x), (b, y))
        for a, b in itertools.combinations(factors, 2)
        for x in factors[a]
        for y in factors[b]
    }


@dataclass(eq=False)
class Suite:
    compiled: dict
    free: dict
    # Serving suites have caches and no backward pass.
    serving: bool = field(default=False)
    # The two tangent passes are checked in place of forward and backward.
    tangents: bool = field(default=False)

    @functools.cached_property
    def configurations(self):
        """Each is the best of many random tries at covering the pairs that are left."""
        rng, left, found = random.Random(0), all_pairs(self.compiled), []
        first, second = itertools.islice(self.compiled, 2)
        starts = list(itertools.product(self.compiled[first], self.compiled[second]))
        while left:
            fixed = dict(zip((first, second), starts.pop(), strict=True)) if starts else {}
            tries = [draw(rng, self.compiled) | fixed for _ in range(100)]
            found.append(max(tries, key=lambda choices: len(pairs(choices) & left)))
            left -= pairs(found[-1])
        return found

    def choices(self, seed):
        compiled = self.configurations[seed % len(self.configurations)]
        return compiled | draw(random.Random(f"choices {seed}"), self.free)


def draw(rng, factors):
    return {name: rng.choice(levels) for name, levels in factors.items()}


def without(factors, *names):
    return {name: levels for name, levels in factors.items() if name not in names}


WIDE_DIMS = ((64, 64), (2, 1), (24, 8), (96, 96), (127, 129), (160, 320))
ALIGNED_DIMS = (*TRAINING["dims"][:5], (40, 104))
NOT_BRIEF = ("block_mask", "dropout", "fp32_results", "misaligned", "max_logit")
NOT_BLACKWELL = ("mask", "block_mask", "dropout", "deterministic", "misaligned")
SUITES = {
    "training": Suite(TRAINING, TRAINING_FREE),
    # What the Hopper family takes.
    "aligned": Suite(
        TRAINING | {"type": ("bf16", "fp16"), "dims": ALIGNED_DIMS, "misaligned": (False,)},
        TRAINING_FREE,
    ),
    # What the brief family takes, in batches that its blocks must walk.
    "brief": Suite(
        TRAINING
        | {"type": ("bf16", "fp16"), "dims": ((32, 32), (64, 64), (40, 8), (72, 128))}
        | dict.fromkeys(NOT_BRIEF, (False,)),
        TRAINING_FREE
        | {"lengths": ("whole",), "chunk": (False,), "positions": (False,)}
        | {"crowd": ((3, 400), (9, 70), (9, 70), (40, 20))},  # the most sequences, and tokens
    ),
    # What the wide family takes, which works in pieces.
    "pieces": Suite(
        TRAINING
        | {"type": ("bf16", "fp16"), "dims": ((264, 72), (40, 512))}
        | dict.fromkeys(("mask", "block_mask", "dropout", "misaligned", "max_logit"), (False,)),
        TRAINING_FREE | {"lengths": ("whole", "whole", "padded", "starts")},
    ),
    # What the Blackwell family takes, in sequences of a few of its tiles.
    "blackwell": Suite(
        TRAINING
        | {"type": ("bf16", "fp16"), "dims": ((64, 64), (128, 128), (72, 72), (40, 104))}
        | dict.fromkeys(NOT_BLACKWELL, (False,)),
        TRAINING_FREE,
    ),
    "blackwell-serving": Suite(
        SERVING
        | {"type": ("bf16", "fp16", "fp8"), "dims": ((64, 64), (128, 128), (192, 128))}
        | {"qv": (False,), "drafts": (False,), "mode": (None, "invariant")},
        SERVING_FREE | {"token_descales": (False,)},
        serving=True,
    ),
    "serving": Suite(SERVING, SERVING_FREE, serving=True),
    # Their bound comes from unfused attention's largest error, so it needs many scores. It has no
    # term for the rounding of q.k, which is what limits fp32.
    "tangents": Suite(
        TRAINING
        | {"type": ("bf16", "fp16"), "dims": ALIGNED_DIMS[:2] + WIDE_DIMS[2:4]}
        | dict.fromkeys(("dropout", "fp32_results", "max_logit"), (False,)),
        TRAINING_FREE | {"probs": (False,), "lengths": ("whole", "packed"), "shortest": (16,)},
        tangents=True,
    ),
    # More choices, all drawn freely. Nearly every mix needs kernels of its own on a GPU.
    "training-wide": Suite(
        {"type": TRAINING["type"], "dims": WIDE_DIMS},
        without(TRAINING | TRAINING_FREE, "type", "dims") | {"mode": SERVING["mode"]},
    ),
    "serving-wide": Suite(
        {"type": tuple(TYPES), "dims": (*WIDE_DIMS, (576, 512))},
        without(SERVING | SERVING_FREE | SCORE_STEPS, "type", "dims")
        | dict.fromkeys(("misaligned", "fp32_results"), SWITCH),
        serving=True,
    ),
}
# Users' functions among the other options. A drawn pair needs kernels of its own on a GPU, so the
# "one-function" suites keep to one pair, and to few types and dims.
FEW = {"type": ("bf16",), "dims": ((64, 64),), "misaligned": (False,), "deterministic": (False,)}
for _name, _kinds in (("functions", ("score", "mask", "both")), ("one-function", ("everything",))):
    _narrowed = {"function": _kinds} | (FEW if "everything" in _kinds else {"dims": WIDE_DIMS[:4]})
    for _use, _factors in (
        ("training", TRAINING | TRAINING_FREE),
        ("serving", SERVING | SERVING_FREE),
    ):
        _factors = _factors | _narrowed
        SUITES[f"{_use}-{_name}"] = Suite(
            {name: _factors[name] for name in ("type", "dims")},
            without(_factors, "type", "dims"),
            serving=_use == "serving",
        )
# Lists of keys among the other options, and the same on one latent head.
LISTS = {"key_block": (1, 1, 3, 16, 64), "shared_list": SWITCH, "probs": (False,)}
LATENT = {"type": ("bf16",), "dims": ((576, 512), (512, 512)), "heads": ("latent",)}
LATENT |= dict.fromkeys((*SCORE_STEPS, "misaligned", "fp32_results", "qv", "append"), (False,))
# What the lists family takes.
NOT_BLOCKS = (*NOT_BRIEF, "bias", "mask", "deterministic", "qv", "drafts", "token_descales")
BLOCKS = {"type": ("bf16",), "dims": ((128, 128),), "key_block": (16, 24, 64, 128)}
BLOCKS |= dict.fromkeys(NOT_BLOCKS, (False,)) | {"mode": (None, "invariant")}
for _use, _factors in (("training", TRAINING | TRAINING_FREE), ("serving", SERVING | SERVING_FREE)):
    for _name, _narrowed in (
        ("lists", {"dims": WIDE_DIMS[:4]}),
        ("latent", LATENT),
        ("blocks", BLOCKS if _use == "serving" else without(BLOCKS, "mode")),
    ):
        _listed = _factors | LISTS | _narrowed
        SUITES[f"{_use}-{_name}"] = Suite(
            {name: _listed[name] for name in ("type", "dims")},
            without(_listed, "type", "dims"),
            serving=_use == "serving",
        )


class Mix:
    """Builds one problem. Whatever lies outside a sequence is NaN."""

    def __init__(self, suite, seed, longest):
        self.choices, self.tangents = suite.choices(seed), suite.tangents
        self.c = c = SimpleNamespace(
            **dict.fromkeys((*TRAINING, *SERVING, *LISTS, "function")) | self.choices
        )
        self.rng = rng = random.Random(seed)
        # For the details that select a kernel: the same in all mixes of one configuration.
        self.steady = random.Random(str([self.choices.get(name) for name in TRAINING]))
        self.generator = torch.Generator().manual_seed(seed)
        most_sequences, most_tokens = self.choices.get("crowd", (3, longest))
        self.longest = min(longest // 2 if max(c.dims) > 128 else longest, most_tokens)
        self.dtype, self.batch = TYPES[c.type], rng.randint(1, most_sequences)
        self.kv_heads = 1 if c.heads == "one" else rng.randint(1 + (c.heads == "grouped"), 2)
        self.heads = self.kv_heads * (1 if c.heads == "equal" else rng.randint(2, 3))
        if c.key_block:  # each query is a tile of its own
            self.longest = longest // (16 if c.heads == "latent" else 4)
        if c.heads == "latent":
            self.kv_heads, self.heads = 1, rng.choice((5, 16, 64))
        self.options = {}
        tensors = self.cached_tensors() if suite.serving else self.training_tensors()
        if c.heads == "latent":
            tensors = (*tensors[:2], tensors[1][..., :512], *tensors[3:])
        self.add_band()
        self.add_scores()
        if c.function:
            self.add_functions(seed)
        if c.fp32_results:
            self.options |= {"out_dtype": F32, "grad_dtype": F32}
        if c.mode:
            self.options |= {"invariant": True} if c.mode == "invariant" else {"splits": 3}
        # With few multiprocessors left, each persistent block takes many tiles in turn.
        self.options["reserved_sms"] = rng.choice((0, 125, 131))
        wanted = {"max_logit": c.max_logit, "probs": c.probs, "dropout_mask": c.probs and c.dropout}
        extras = ["lse", *(name for name in wanted if wanted[name])]
        layouts = {name: self.layout() for name in ("out", "d_q", "d_k", "d_v")}
        if c.misaligned:
            layouts["out"] = layouts["d_k"] = layouts["d_q"] = rng.choice(LAYOUTS[3:])
        small = ("lse", "stats", "max_logit", "probs", "d_bias", "d_sinks")
        layouts |= {name: rng.choice(LAYOUTS) for name in small}
        self.call = Call(*tensors, extras=extras, layouts=layouts, **self.options)
        if c.key_block:
            self.add_lists()

    def coin(self):
        return self.rng.random() < 0.5

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator)

    def upto(self, most):
        """Favours large values, so that few problems are all but empty."""
        return max(self.rng.randint(0, most), self.rng.randint(0, most))

    def length(self):
        """Often at the edge of a tile."""
        edge = self.rng.choice((0, 64, 64, 128, 128, 192, 256, 384, 512)) + self.rng.randint(-1, 1)
        at_edge = self.coin() and 0 < edge <= self.longest
        return max(edge if at_edge else self.upto(self.longest), self.choices.get("shortest", 1))

    def layout(self):
        return self.rng.choice(LAYOUTS if self.c.misaligned else LAYOUTS[:3])

    def sequences(self, side, kind, slots):
        """Sets one side's options. Returns which tokens count, shaped as the leading axes."""
        rng, packed = self.rng, kind in ("packed", "sums")
        if kind == "whole":
            return torch.ones(self.batch, slots[0], dtype=torch.bool)
        slots = (
            [0 if rng.random() < 0.1 else n for n in slots] if packed else slots[:1] * len(slots)
        )
        starts = [rng.randint(0, n // 3) if kind == "starts" else 0 for n in slots]
        lengths = [n - start for n, start in zip(slots, starts, strict=True)]
        if kind != "packed":
            lengths = [rng.choice((0, n, n, *(self.upto(n),) * 7)) for n in lengths]
        fields = {
            "offsets": packed and int32(0, *itertools.accumulate(slots)),
            "starts": kind == "starts" and int32(*starts),
            "lengths": kind in ("padded", "starts") and int32(*lengths),
            "length_sums": kind == "sums" and int32(0, *itertools.accumulate(lengths)),
        }
        self.options |= {f"{side}_{name}": x for name, x in fields.items() if x is not False}
        counted = [
            (torch.arange(n) >= start) & (torch.arange(n) < start + length)
            for n, start, length in zip(slots, starts, lengths, strict=True)
        ]
        spare = torch.zeros(rng.choice((0, 0, 5)), dtype=torch.bool)
        return torch.cat((*counted, spare)) if packed else torch.stack(counted)

    def tokens(self, counted, heads, dim, dtype=None, spread=1, layout=None):
        x = spread * self.normal(*counted.shape, heads, dim)
        x = torch.where(counted[..., None, None], x, NAN).to(dtype or self.dtype)
        return laid_out(x, layout or self.layout())

    def queries(self, counted):
        self.len_q = counted.shape[-1]
        layout = "misaligned" if self.c.misaligned else None
        return self.tokens(counted, self.heads, self.c.dims[0], None, 1 + 3 * self.c.peaked, layout)

    def training_tensors(self):
        c, (dim, dim_v) = self.c, self.c.dims
        kinds = ("packed", "padded") if c.lengths == "packed queries" else (c.lengths,) * 2
        slots = [self.length() for _ in range(self.batch)]
        rows = self.sequences("q", kinds[0], slots)
        keys = self.sequences(
            "k", kinds[1], slots if self.coin() else [self.length() for _ in slots]
        )
        self.len_k = keys.shape[-1]
        names = ["d_q", "d_k", "d_v", *["d_bias"] * c.bias, *["d_sinks"] * bool(c.sinks)]
        if c.gradients == "some":
            # One at least of the three main ones, without which the Hopper family refuses.
            names = {*self.steady.sample(names, 1 + len(names) // 4), self.steady.choice(names[:3])}
        self.options |= {
            "gradients": sorted(names),
            "saved": c.saved,
            "deterministic": c.deterministic,
        }
        return (
            self.queries(rows),
            self.tokens(keys, self.kv_heads, dim),
            self.tokens(keys, self.kv_heads, dim_v),
            self.tokens(rows, self.heads, dim_v),
            torch.where(rows[..., None], self.normal(*rows.shape, self.heads), NAN)
            if c.d_lse
            else None,
        )

    def cached_tensors(self):
        c, rng, o, (dim, dim_v) = self.c, self.rng, self.options, self.c.dims
        slots = [
            rng.randint(1, 4) if c.queries == "few" else self.length() for _ in range(self.batch)
        ]
        rows = self.sequences("q", "packed" if c.packed else "whole", slots)
        room = max(slots) if c.append else 0
        page = rng.choice((1, 16, 48, 64, 256))
        self.len_k = capacity = -(-(self.length() + self.length() + room) // page) * page
        o["k_lengths"] = lengths = int32(*(rng.randint(0, capacity - room) for _ in slots))
        entries = self.batch + 2 * c.cache_index
        index = int32(*rng.sample(range(entries), self.batch)) if c.cache_index else slice(None)
        o["cache_index"] = index if c.cache_index else None
        keys = torch.zeros(entries, capacity, dtype=torch.bool)
        keys[index] = torch.arange(capacity) < lengths[:, None]
        if c.left_padding:
            o["k_starts"] = starts = (lengths * self.uniform(self.batch) / 2).int()
            o["k_lengths"] = lengths - starts
            keys[index] &= torch.arange(capacity) >= starts[:, None]
        if c.cache == "paged":
            order = torch.randperm(keys.numel() // page, generator=self.generator)
            keys, o["page_table"] = (
                keys.view(-1, page)[order],
                order.argsort().int().view(entries, -1),
            )
        cache_type = E4M3 if "fp8" in c.type else self.dtype
        for name in {"fp8": "qkv", "fp8 cache": "kv"}.get(c.type, ""):
            o[f"{name}_descale"] = 0.5 + self.uniform(self.batch, self.kv_heads)
        if c.append:
            o["k_new"], o["v_new"] = (self.tokens(rows, self.kv_heads, n) for n in c.dims)
            o["new_offsets"] = o.get("q_offsets")
        if c.append == "rotary" and c.type != "fp8":
            angles = 6 * self.uniform(capacity + 8, min(rng.choice((8, dim)), dim // 2))
            o |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
            o |= {"rotary_interleaved": self.coin(), "rotary_fixed_query": self.coin()}
            o["rotary_positions"] = lengths.flip(0) + 3 if self.coin() else None
        o["qv"] = self.tokens(rows, self.heads, dim_v) if c.qv else None
        if c.drafts:
            # In a packed batch, a long sequence may have more queries than the mask has columns.
            width = rng.choice((3, max(slots))) if c.packed else slots[0] + rng.choice((0, 2))
            mask = self.uniform(*rows.shape[self.coin() - 2 :], width) < 0.6
            o["draft_mask"] = laid_out(mask, rng.choice(LAYOUTS))
        caches = (self.tokens(keys, self.kv_heads, n, cache_type) for n in c.dims)
        tensors = self.queries(rows), *caches
        if "fp8" in c.type and c.token_descales and not c.append:
            for name in ("k_token_descale", "v_token_descale"):
                factors = 0.25 + self.uniform(*keys.shape, self.kv_heads)
                o[name] = torch.where(keys[..., None], factors, NAN)
        return tensors

    def add_band(self):
        c, rng, o = self.c, self.rng, self.options
        o |= {"causal": c.causal, "align": c.align}
        if c.window:
            left, right = rng.randint(-2, self.longest // 2), rng.randint(-2, self.longest // 2)
            if left < 0 and (c.causal or right <= 0):  # refused, as "no bound" written wrongly
                left = -left
            if right < 0 and left == 0:
                right = -right
            o["window"] = (
                None if c.window == "right" else left,
                None if c.window == "left" else right,
            )
        if c.chunk:
            o["chunk"] = rng.choice((5, 64, *(self.length(),) * 4))
        if c.positions:
            base = rng.choice((0, 1000, 2**27))
            o |= {f"{side}_position": base + rng.randint(0, 20) for side in "qk"}
            o[f"{rng.choice('qk')}_positions"] = (9 * self.uniform(self.batch)).int()
        if self.coin():
            o |= {"max_q_length": self.length(), "max_k_length": self.length()}

    def score_shape(self, rows, columns):
        """Broadcasts over some axes."""
        sizes = zip((self.batch, self.heads, rows, columns), (0.5, 0.5, 0.25, 0.05), strict=True)
        return [1 if self.rng.random() < chance else size for size, chance in sizes]

    def head_shape(self, per_batch):
        return (self.batch, self.heads)[not per_batch :]

    def add_scores(self):
        c, rng, o = self.c, self.rng, self.options
        if c.scale:
            o["scale"] = rng.choice((0.25, 2, -1)) * c.dims[0] ** -0.5
        if c.softcap:
            o["softcap"] = rng.choice((0.5, 5.0, 50.0))
        if c.bias:
            shape = self.score_shape(self.len_q, self.len_k)
            if "crowd" in self.choices and "d_bias" in o["gradients"]:  # as the brief kernels sum
                shape[1:] = self.heads if shape[0] > 1 else shape[1], self.len_q, self.len_k
            bias = torch.where(
                self.uniform(*shape) < rng.choice((0, 0.1)), -INF, self.normal(*shape)
            )
            # The bias's type may select a kernel, so it follows a choice that already does.
            dtype = F32 if c.deterministic or self.dtype == E4M3 else self.dtype
            o["bias"] = laid_out(bias.to(dtype), rng.choice(LAYOUTS) if c.misaligned else "sliced")
        if c.mask:
            mask = self.uniform(*self.score_shape(self.len_q, self.len_k)) < rng.uniform(0.3, 1)
            o["mask"] = laid_out(mask, rng.choice(LAYOUTS))
        if c.block_mask:
            o["block_size"] = size = tuple(rng.choice((7, 16, 64, 128)) for _ in "qk")
            shape = self.score_shape(-(-self.len_q // size[0]), -(-self.len_k // size[1]))
            o["block_mask"] = self.uniform(*shape) < 0.8
        if c.alibi:
            o["alibi_slopes"] = 0.3 * self.uniform(*self.head_shape(self.coin()))
        if c.sinks:
            sinks = 3 * self.normal(*self.head_shape(self.coin()))
            o["sinks"] = sinks.to(self.steady.choice((F32, BF16, F16)))
        if c.dropout:
            o |= {"dropout": rng.choice((0.1, 0.37, 0.9)), "first_batch": rng.choice((0, 7))}
            o["first_head"] = rng.choice((0, 5))
            for name in ("seed", "offset"):
                value = rng.getrandbits(63)
                o[name] = torch.tensor([value]) if self.coin() else value

    def add_lists(self):
        """Those of tokens in no sequence hold an entry that would be a fault."""
        call, block = self.call, self.c.key_block
        problem = oracle.Problem(*call.inputs.values(), call.options)
        heads, width = 1 if self.c.shared_list else self.kv_heads, self.upto(80 // block) + 1
        blocks = torch.from_numpy(-(-problem.keys.length // block))[:, None, None, None]
        places = 1.2 * self.uniform(self.batch, problem.queries.longest, heads, width)
        lists = torch.where((places < 1) & (blocks > 0), places * blocks, -1).int()
        lists = problem.queries.scatter(lists, problem.packed, 2**30)
        call.options |= {"key_indices": laid_out(lists, self.layout()), "key_block": block}
        call.gradients.pop("d_bias", None)

    def add_functions(self, seed):
        kind, o = self.c.function, self.options
        if kind == "everything":
            o |= functions.EVERYTHING | {"captured": functions.captures(self.generator)}
        else:
            dtype = self.rng.choice((F32, BF16, F16))
            o |= functions.Drawn(seed).options(
                self.generator, kind != "mask", kind != "score", dtype
            )
        if "gradients" in o and "score_mod" in o:
            # A GPU adds these up in no fixed order.
            learned = [] if o["deterministic"] else ["table", "gains", "heat"]
            o["gradients"] = [name for name in o["gradients"] if name != "d_bias"]
            o["gradients"] += [f"d_captured_{name}" for name in learned]

    def __str__(self):
        shapes = " ".join(f"{name}{list(x.shape)}" for name, x in self.call.inputs.items())
        on = (name if x is True else f"{name}={x}" for name, x in self.choices.items() if x)
        return f"{shapes} {' '.join(on)}"
