"""What the text of a function means, and how a bad one is refused."""

import math

import numpy as np
import pytest
import torch

import rapt
from guarded import Call
from samples import int32

ROWS = 12
INT_MIN = -(2**31)


def values(text, **captured):
    """With one key and a product of 0, a row's LSE is the function's result."""
    q, k = np.zeros((1, ROWS, 1, 1), np.float32), np.zeros((1, 1, 1, 1), np.float32)
    options = {"score_mod": text, "captured": captured, "align": "top_left", "return_lse": True}
    return rapt.attention(q, k, k, **options)[1].ravel().tolist()


MEANINGS = {
    "1 + 2 * q_idx % 5 << 1 | 1": lambda i: (1 + 2 * i % 5 << 1) | 1,
    "(q_idx - 6) / 4": lambda i: math.trunc((i - 6) / 4),
    "(q_idx - 6) % 4": lambda i: math.fmod(i - 6, 4),
    "floor_div(q_idx - 6, -4) + 10 * floor_mod(q_idx - 6, 4)": lambda i: (
        (i - 6) // -4 + 10 * ((i - 6) % 4)
    ),
    "7 / (q_idx - 3) + 7 % (q_idx - 3)": lambda i: (
        0 if i == 3 else int(7 / (i - 3)) + 7 % abs(i - 3)
    ),
    "2147483647 + q_idx < 0": lambda i: i > 0,
    "0x80000000 / (q_idx - 1) == 0x80000000": lambda i: i in (0, 2),
    "(1 << q_idx * 4) != 0": lambda i: i < 8,
    "-64 >> q_idx * 4": lambda i: -64 >> i * 4,
    "(int)(q_idx * -0.75f)": lambda i: int(i * -0.75),
    "(int)(q_idx * 1e9) == 2147483647": lambda i: i > 2,
    "rint(q_idx / 2.0) + 10 * ceil(q_idx / 4.0)": lambda i: round(i / 2) + 10 * math.ceil(i / 4),
    "pow(-2, q_idx % 4) + powf(q_idx, .5)": lambda i: (-2) ** (i % 4) + i**0.5,
    "sin(q_idx) * cos(q_idx) + sigmoid(q_idx)": lambda i: (
        math.sin(2 * i) / 2 + 1 / (1 + math.e**-i)
    ),
    "q_idx > 8 ? 1 : q_idx > 4 ? 2 : 3.5": lambda i: 1 if i > 8 else 2 if i > 4 else 3.5,
    "bool odd = q_idx & 1, big = q_idx & 8; return odd + big;": lambda i: i % 2 + (i > 7),
    "if (q_idx < 3) return 1; if (q_idx < 6) { return 2; } else q_idx *= 2; return q_idx;": (
        lambda i: 1 if i < 3 else 2 if i < 6 else 2 * i
    ),
    "int x = 1; { int x = 5; x++; } /* x is 1 */ return x; // still": lambda i: 1,
    "int n = 0; for (int i = 0; i < 4; ++i) if (q_idx >> i & 1) n++; return n;": int.bit_count,
    "for (int i = 9; i; i -= 3) if (q_idx >= i) return i; return -1;": lambda i: (
        min(i // 3 * 3, 9) or -1
    ),
    "int n = 2; for (int i = 0; i < 0; i++) n = 9; return n;": lambda i: 2,
}


@pytest.mark.parametrize("text", MEANINGS)
def test_a_text_means_what_c_does(text):
    assert values(text) == pytest.approx([float(MEANINGS[text](i)) for i in range(ROWS)], abs=1e-5)


def test_captured_values_are_read_through_their_strides():
    table = np.arange(40, dtype=np.float32).reshape(4, 10)[::-1, ::2]
    text = "t[q_idx % size(t, 0)][from_end(-2, size(t, 1))] * gain + flag"
    got = values(text, t=table, gain=0.5, flag=np.array(True))
    assert got == [table[i % 4, -2] * 0.5 + 1 for i in range(ROWS)]


REFUSED = {
    "": "line 1, column 1: expected a value, but the text ends",
    "score +\n  tabel[h]": 'line 2, column 3: "tabel" is neither declared nor captured',
    "erf(score)": 'column 1: there is no function "erf"',
    "score % 2": '"%" takes ints, but is given a float',
    "while (1) score++; return score;": 'the language has no "while"',
    "if (h) return score;": "can end without a return",
    "for (int i = 0; i < h; i++) score++; return score;": "count must follow from the text alone",
    "for (int i = 0; 1; i++) ; return score;": "at most 256 passes",
    "for (int i = 0; i < 9; i++) i--; return score;": "at most 256 passes",
    "for (int i = 0; i < 256; i++) " * 3 + "; return score;": "over 100000 tokens",
    "for (int i = 0; i < 256; i++) score = tanh(score); return score;": "too long",
    "const int n = 1; n = 2; return n;": '"n" cannot be assigned',
    "float x; return x;": "needs a first value",
    "010": "octal",
    "2147483648": "too large for an int",
    "1e39": "too large for a float",
    "score /* ...": "never ends",
    '#include "x"': "no use for the byte 0x23",
    'score; } asm("trap;"); {': "expected an assignment",
    "score \N{MINUS SIGN} 1": "column 7: the language has no use for the byte 0xe2",
    "(" * 9999 + "score" + ")" * 9999: "nested over 64 deep",
    "- " * 999 + "score": "nested over 64 deep",
    "{" * 9999 + ";": "nested over 64 deep",
    "score" + " " * 65536: "longer than 65536 bytes",
    "score\0 + 1": "null",
}


@pytest.mark.parametrize("text", REFUSED, ids=lambda text: ascii(text[:40]))
def test_a_bad_text_is_refused_with_its_place(text):
    with pytest.raises(ValueError, match=REFUSED[text]):
        values(text)


@pytest.mark.parametrize(
    ("text", "captured", "message"),
    [
        ("t[h]", {"t": np.ones((2, 2), np.float32)}, '"t" takes 2 indices'),
        ("t[0.5]", {"t": np.ones(2, np.float32)}, "an index must be an int"),
        ("t[score > 0]", {"t": np.ones(2, np.float32)}, "cannot depend on the score"),
        ("t[0]", {"t": np.ones(0, np.float32)}, "0 elements along axis 0"),
        ("t[0]", {"t": np.ones((1,) * 5, np.float32)}, "axes"),
        ("score", {"unread": 1}, 'no function reads the captured "unread"'),
        ("h", {"h": 1}, 'unlike "h"'),
        ("n", {"n": 2**31}, "no int of 32 bits"),
        ("x", {"x": 1e39}, "too large for a float"),
        ("x", {"x y": 1}, "not a name"),
        ("t[q_idx]", {"t": np.ones(ROWS - 1, np.float32)}, 'q_idx = 11 .* reads outside "t"'),
        ("t[0]", {"t": np.array([INT_MIN - 1])}, "needs over 32 bits"),
    ],
)
def test_a_bad_capture_is_refused(text, captured, message):
    with pytest.raises(ValueError, match=message):
        values(text, **captured)


def test_a_read_that_does_not_happen_is_no_fault():
    t = np.arange(4, dtype=np.float32)
    expected = [i if i < 4 else 9 for i in range(ROWS)]
    assert values("q_idx < 4 ? t[q_idx] : 9", t=t) == expected
    assert values("if (q_idx >= size(t, 0)) return 9; return t[q_idx];", t=t) == expected
    assert values("q_idx >= 4 || t[q_idx] > 1", t=t) == [x > 1 for x in expected]


@pytest.mark.parametrize(("length", "faults"), [(70, 0), (69, rapt.Fault.READ)])
def test_a_read_out_of_bounds_is_clamped_and_reported(target, length, faults):
    """Only a pair that the band shows counts: the other distances are negative."""
    q = torch.randn(1, 70, 1, 16).bfloat16()
    options = {"score_mod": "score + t[q_idx - kv_idx]", "captured": {"t": torch.randn(length)}}
    results = target.results(Call(q, q, q, causal=True, faults=int32(0), **options))
    assert results["faults"].item() == faults
    assert results["out"].isfinite().all()
