"""Score and mask functions for the oracle: each is a C text with its meaning in PyTorch."""

import random

import torch

EXTENTS = {"table": (3, 37), "gains": (11,), "heat": (), "groups": (23,), "flags": (5, 7)}


class Written(str):
    """`meaning` takes an object with the arguments, the numbers and read(name, *indices)."""

    def __new__(cls, text, meaning):
        self = super().__new__(cls, text)
        self.meaning = meaning
        return self


def wrapped(x):
    return (x + 2**31) % 2**32 - 2**31


def divided(a, b, mode):
    return torch.where(b == 0, 0, torch.div(a, torch.where(b == 0, 1, b), rounding_mode=mode))


def remainder(a, b, mode):
    return torch.where(b == 0, 0, a - b * divided(a, b, mode))


ON_INTS = {
    "({} + {})": torch.add,
    "({} - {})": torch.sub,
    "({} * {})": torch.mul,
    "({} / {})": lambda a, b: divided(a, b, "trunc"),
    "({} % {})": lambda a, b: remainder(a, b, "trunc"),
    "floor_div({}, {})": lambda a, b: divided(a, b, "floor"),
    "floor_mod({}, {})": lambda a, b: remainder(a, b, "floor"),
    "({} & {})": torch.bitwise_and,
    "({} | {})": torch.bitwise_or,
    "({} ^ {})": torch.bitwise_xor,
    "({} >> ({} & 7))": lambda a, b: a >> (b & 7),
    "({} << ({} & 3))": lambda a, b: a << (b & 3),
    "min({}, {})": torch.minimum,
    "max({}, {})": torch.maximum,
    "abs({} - {})": lambda a, b: wrapped(a - b).abs(),
}
COMPARISONS = {"<": torch.lt, "<=": torch.le, ">": torch.gt, ">=": torch.ge}
COMPARISONS |= {"==": torch.eq, "!=": torch.ne}
# Each is smooth, or bends where no sample lies, so that rounding cannot choose another branch.
ON_FLOATS = {
    "({} + {})": torch.add,
    "({} - 0.5 * {})": lambda a, b: a - 0.5 * b,
    "({} * tanh({}))": lambda a, b: a * b.tanh(),
    "({} * sigmoid({}))": lambda a, b: a * b.sigmoid(),
    "({} / (2 + cos({})))": lambda a, b: a / (2 + b.cos()),
    "({} + sin({}))": lambda a, b: a + b.sin(),
    "({} + log(1 + exp(tanh({}))))": lambda a, b: a + (1 + b.tanh().exp()).log(),
    "({} - sqrt(1 + pow({}, 2)))": lambda a, b: a - (1 + b**2).sqrt(),
    "({} + log2(3 + exp2(sin({}))))": lambda a, b: a + (3 + b.sin().exp2()).log2(),
    "({} + 3 * tanh({} / 3))": lambda a, b: a + 3 * (b / 3).tanh(),
}


class Drawn:
    """A random pair of functions. Each method gives an expression's text and its meaning."""

    def __init__(self, seed):
        self.rng = random.Random(f"functions {seed}")

    def joined(self, table, a, b, after=lambda x: x):
        template = self.rng.choice(list(table))
        return template.format(a[0], b[0]), lambda c: after(table[template](a[1](c), b[1](c)))

    def chosen(self, truth, a, b):
        text = f"({truth[0]} ? {a[0]} : {b[0]})"
        return text, lambda c: torch.where(truth[1](c), a[1](c), b[1](c))

    def read(self, name, depth):
        pairs = [(self.integer(depth), extent) for extent in EXTENTS[name]]
        text = name + "".join(f"[floor_mod({x[0]}, {extent})]" for x, extent in pairs)
        return text, lambda c: c.read(name, *(x[1](c) % extent for x, extent in pairs))

    def integer(self, depth):
        kind = self.rng.randrange(10) if depth > 0 else None
        if kind is None or kind < 2:
            name = self.rng.choice(
                ["b", "h", "width", "7", "-3", "64", *["q_idx", "kv_idx", "-"] * 3]
            )
            if name == "-":
                return "(q_idx - kv_idx)", lambda c: c.q_idx - c.kv_idx
            if name[-1].isdigit():
                return f"({name})", lambda c: c.b * 0 + int(name)
            return name, lambda c: c.b * 0 + getattr(c, name)
        if kind == 2:
            return self.read("groups", depth - 1)
        a, b = self.integer(depth - 1), self.integer(depth - 2)
        if kind == 3:
            return self.chosen(self.truth(depth - 1), a, b)
        return self.joined(ON_INTS, a, b, wrapped)

    def truth(self, depth):
        kind = self.rng.randrange(8) if depth > 0 else 7
        if kind == 0:
            return self.read("flags", depth - 1)
        if kind < 4:
            logic = {"({} && {})": torch.logical_and, "({} || {})": torch.logical_or}
            logic["({} || !{})"] = lambda a, b: a | ~b
            return self.joined(logic, self.truth(depth - 1), self.truth(depth - 1))
        table = {f"({{}} {sign} {{}})": x for sign, x in COMPARISONS.items()}
        return self.joined(table, self.integer(depth), self.integer(depth - 1))

    def real(self, depth, on_score):
        kind = self.rng.randrange(6) if depth > 0 else None
        if kind is None and on_score:
            return "score", lambda c: c.score
        if kind is None or (kind == 0 and not on_score):
            name = self.rng.choice(["table", "gains", "heat", "slope"])
            if name in EXTENTS:
                return self.read(name, 1)
            x = self.integer(1)
            text = f"(slope * floor_mod({x[0]}, 9))"
            return text, lambda c: c.slope * (x[1](c) % 9).to(c.score.dtype)
        a = self.real(depth - 1, on_score)
        if kind == 1:
            return self.chosen(self.truth(1), a, self.real(depth - 1, on_score))
        return self.joined(ON_FLOATS, a, self.real(depth - 1, on_score and self.rng.random() < 0.3))

    def options(self, generator, has_score=True, has_mask=True, dtype=torch.float32):
        options = {}
        if has_score:
            options["score_mod"] = Written(*self.real(self.rng.randint(1, 3), True))
        if has_mask:
            options["mask_mod"] = Written(*self.truth(3))
        texts = " ".join(options.values())
        return options | {
            "captured": {n: x for n, x in captures(generator, dtype).items() if n in texts}
        }


def captures(generator, dtype=torch.float32):
    def normal(name):
        return torch.randn(EXTENTS[name], generator=generator)

    return {
        "table": normal("table").to(dtype).T.contiguous().T,
        "gains": normal("gains"),
        "heat": normal("heat"),
        "groups": (normal("groups").abs() * 2).cumsum(0).long(),
        "flags": normal("flags") > -0.5,
        "width": int(torch.randint(5, 90, (), generator=generator)),
        "slope": 0.25,
    }


def _everything(c):
    distance = c.q_idx - c.kv_idx
    near = c.read("table", c.h % 3, distance % 37) + c.read("table", c.b % 3, c.kv_idx % 37)
    rows = c.read("gains", c.q_idx % 11) * c.read("gains", (c.q_idx % 11 * (c.kv_idx % 11)) % 11)
    # Where the mask hides the score, the logarithm is NaN.
    fading = (c.width + 1 - distance).clamp(min=1).to(c.score.dtype).log()
    return 3 * (c.score / 3).tanh() * c.read("heat") * fading / 4 + near + c.slope * rows


# One pair with every kind of read, for the emulator, where each new function is slow to compile.
EVERYTHING = {
    "score_mod": Written(
        """float near = table[h % 3][floor_mod(q_idx - kv_idx, 37)] + table[b % 3][kv_idx % 37];
        int row = floor_mod(q_idx, 11);
        float rows = gains[row] * gains[row * (kv_idx % 11) % 11];
        float fading = log(width + 1 - (q_idx - kv_idx));
        return 3 * tanh(score / 3) * heat * fading / 4 + near + slope * rows;""",
        _everything,
    ),
    "mask_mod": Written(
        """if (q_idx - kv_idx > width) return false;
        return groups[kv_idx / 64 % 23] % 3 != 1 || flags[(b + h) % 5][floor_mod(q_idx, 7)];""",
        lambda c: (
            (c.q_idx - c.kv_idx <= c.width)
            & (
                (c.read("groups", c.kv_idx // 64 % 23) % 3 != 1)
                | c.read("flags", (c.b + c.h) % 5, c.q_idx % 7)
            )
        ),
    ),
}
