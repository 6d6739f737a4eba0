"""Bad input raises an error that names the cause, and nothing is written."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import rapt
from api_inputs import indices, qkv

Q, K, V = qkv("cpu")
LENGTHS = indices("cpu", 3, 4)

BAD_ARGUMENTS = [
    ({"q": [1.0]}, TypeError, "q must be a PyTorch tensor or a NumPy array, not list"),
    ({"k": None}, TypeError, "k must be a PyTorch tensor"),
    ({"v": V.numpy()}, TypeError, "v must be a PyTorch tensor"),
    ({"q": Q.double()}, TypeError, "q has type torch.float64"),
    ({"q": Q[0, 0]}, ValueError, r"q has shape \(4, 64\)"),
    ({"k": K[:1]}, ValueError, r"k has shape \(1, 13, 2, 64\); it must be \(2, 13, 2, 64\)"),
    ({"k": K[..., :8]}, ValueError, "k has shape"),
    ({"v": V[:, :5]}, ValueError, "v has shape"),
    ({"k": K.half()}, ValueError, "k is fp16, but here it must be fp32"),
    ({"k": K.to("meta")}, TypeError, "k must be a dense tensor"),
    ({"k": K.to_sparse()}, TypeError, "k must be a dense tensor"),
    ({"k": Q[:, :, :3], "v": Q[:, :, :3]}, ValueError, "does not divide"),
    ({"casual": True}, TypeError, "unknown option 'casual'"),
    ({"causal": "no"}, TypeError, "causal must be a bool, not str"),
    ({"align": "left"}, ValueError, "align is 'left'"),
    ({"window": 4}, TypeError, "window must be a pair"),
    ({"window": (1, 2, 3)}, ValueError, "window must be a pair"),
    ({"window": (1.5, 2)}, TypeError, "window's left side must be an int"),
    ({"chunk": 2**70}, ValueError, "chunk does not fit"),
    ({"scale": "1"}, TypeError, "scale must be a number"),
    ({"scale": float("nan")}, ValueError, "scale is nan"),
    ({"softcap": 1e-60}, ValueError, "softcap is too small"),
    ({"dropout": 1.5}, ValueError, "dropout is 1.5"),
    ({"dropout": 0.5, "seed": 0.5}, TypeError, "seed must be an int"),
    ({"dropout": 0.5, "seed": 2**64}, ValueError, "seed does not fit"),
    ({"bias": torch.zeros(3, 13)}, ValueError, r"must broadcast to \(2, 4, 9, 13\)"),
    ({"bias": np.zeros(13, np.float32)}, TypeError, "bias is a NumPy array, but q is a tensor"),
    ({"mask": torch.zeros(13)}, ValueError, "mask is fp32"),
    ({"block_size": 4}, ValueError, "block_mask and block_size must be given together"),
    ({"k_lengths": LENGTHS.short()}, TypeError, "k_lengths has type torch.int16; it must be int32"),
    ({"k_lengths": LENGTHS[:1]}, ValueError, r"k_lengths has shape \(1\); it must be \(2\)"),
    ({"k_lengths": [3, 4]}, TypeError, "k_lengths must be a PyTorch tensor or a NumPy array"),
    ({"k_lengths": LENGTHS.repeat(2)[::2]}, ValueError, "k_lengths must be contiguous"),
    ({"k_new": K, "v_new": V}, ValueError, "lengths"),
    ({"kernels": "family=none"}, (ValueError, rapt.UnsupportedError), "none"),
    ({"threads": -1}, ValueError, "threads is -1"),
]


@pytest.mark.parametrize(("changes", "kind", "message"), BAD_ARGUMENTS)
def test_bad_arguments(changes, kind, message):
    arguments = {"q": Q, "k": K, "v": V} | changes
    with pytest.raises(kind, match=message):
        rapt.attention(**arguments)
    out = torch.full_like(Q, 7)
    with pytest.raises(kind, match=message):
        rapt.forward(**arguments, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"out": None}, "out cannot be left out"),
        ({"out": torch.empty(2, 9, 4, 63)}, "out has shape"),
        ({"out": torch.empty(64).expand_as(Q)}, "cannot be an expanded view"),
        ({"out": torch.empty_like(Q), "out_dtype": torch.float16}, "out_dtype is torch.float16"),
        ({"lse": torch.empty(2, 4, 9)}, "lse has shape"),
        ({"dropout_mask": True}, "needs dropout"),
    ],
)
def test_bad_buffers(arguments, message):
    with pytest.raises(ValueError, match=message):
        rapt.forward(Q, K, V, **arguments)


def c_only_names():
    """What rapt.h calls a field or a flag, where Python has no argument of that name."""
    header = (Path(__file__).parents[2] / "include/rapt.h").read_text()
    code = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    return set(re.findall(r"\w+_\w+", code)) - {*rapt._native.fields, "rapt_problem"}


def test_errors_use_pythons_names():
    """Tries each option with values of its kind, alone and beside a valid append."""
    tensors = [Q, K, LENGTHS, indices("cpu", 0, 99, -1), torch.ones(1), torch.ones(1) > 0]
    tensors += [indices("cpu", 0, 9).view(2, 1), torch.ones(0, 2), torch.ones(5, 40)]
    values = {"tensor": tensors, "seed": tensors, "flag": [True], "int": [-1, 2**62]}
    values |= {"float": [-1.0, float("inf")], "pair": [(-1, -1), (2**40, 1)], "str": ["top_left"]}
    append = {"k_new": K, "v_new": V, "k_lengths": 0 * LENGTHS}
    partners = {"rotary_cos": "rotary_sin", "k_new": "v_new"}
    messages = set()
    for name, base in itertools.product(rapt._native.options, ({}, append)):
        for value in values.get(rapt._native.fields[name][0], []):
            options = base | {name: value, partners.get(name, name): value}
            if name == "block_size":
                options["block_mask"] = torch.ones(1) > 0
            try:
                rapt.attention(Q, K.clone(), V.clone(), **options)
            except (TypeError, ValueError) as error:
                messages.add(str(error))
    for call in (
        lambda: rapt.attention(Q, Q[:, :, :3], Q[:, :, :3]),
        lambda: rapt.attention(Q[..., :0], K[..., :0], V),
        lambda: rapt.forward(Q, K, V, workspace=torch.empty(1)),
        lambda: rapt.merge(Q[None] > 0, Q[None, ..., 0]),
        lambda: rapt.merge(Q[None], Q[None, ..., 0].half()),
    ):
        with pytest.raises(ValueError) as caught:
            call()
        messages.add(str(caught.value))
    leak = re.compile(rf"\b({'|'.join(c_only_names())})\b|(?<!torch)\.(type|data|stride)|keys\.")
    assert len(messages) > 150
    assert not [message for message in messages if leak.search(message)]


@pytest.mark.parametrize("text", ["len_k", "block_q=1", "family=len_k", "len_k=1 len_k=2"])
def test_errors_quote_the_callers_text_as_it_is(text):
    with pytest.raises((ValueError, rapt.UnsupportedError), match=text.split("=1 ")[0]):
        rapt.attention(Q, K, V, kernels=text)


def test_a_bad_out_dtype():
    with pytest.raises(TypeError, match="dtype"):
        rapt.attention(Q, K, V, out_dtype="float32")
    with pytest.raises(ValueError, match="out is fp16"):
        rapt.attention(Q, K, V, out_dtype=torch.float16)


def test_backward_needs_what_forward_left():
    f = rapt.forward(Q, K, V, lse=True)
    with pytest.raises(ValueError, match="stats or lse"):
        rapt.backward(Q, Q, K, V, f.out)
    with pytest.raises(ValueError, match="dropout_state, or its seed"):
        rapt.backward(Q, Q, K, V, f.out, lse=f.lse, dropout=0.5)
    with pytest.raises(ValueError, match="d_bias needs bias"):
        rapt.backward(Q, Q, K, V, f.out, lse=f.lse, d_bias=True)


def test_a_bad_index_raises_on_the_cpu():
    with pytest.raises(ValueError, match="length, start or position is out of range"):
        rapt.attention(Q, K, V, k_lengths=indices("cpu", 3, 14))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_index": indices("cpu", 1, 0)}, "cache_index is forward only"),
        ({"qv": Q}, "qv is forward only"),
        ({"alibi_slopes": torch.rand(4, requires_grad=True)}, "alibi_slopes requires a gradient"),
    ],
)
def test_a_missing_gradient_raises(options, message):
    out = rapt.attention(Q.clone().requires_grad_(), K, V, **options)
    with pytest.raises(rapt.UnsupportedError, match=message):
        out.sum().backward()


def test_bad_merges():
    with pytest.raises(ValueError, match="at least one part"):
        rapt.merge([], [])
    with pytest.raises(ValueError, match="lses has shape"):
        rapt.merge([Q, Q], [Q[..., 0]])


def test_a_missing_pack(tmp_path):
    with pytest.raises(OSError, match="absent"):
        rapt.load_pack(tmp_path / "absent")


def test_devices_must_agree(gpu):
    with pytest.raises(ValueError, match="k is a tensor on cpu, but q is a tensor on cuda:0"):
        rapt.attention(Q.to(gpu), K, V)
