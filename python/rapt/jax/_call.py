"""One pass on one device, as a JAX primitive that becomes a custom call of XLA."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from rapt import _axes, _buffers, _native
from rapt._types import Array, Named

_DEVICES = {"cpu": 0, "cuda": 1}  # rapt_device
# JAX has no 64-bit integers unless it is asked to, so these are pairs of uint32.
WIDE_WORDS = ("seed", "offset")


@dataclass(frozen=True)
class Pass:
    """All of a pass but its arrays' values and shapes."""

    backward: bool
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    settings: tuple[tuple[str, Any], ...]
    v_is_k: bool = False  # as a latent cache must be
    mapped: int = 0  # how many axes vmap has put before each array's own

    @property
    def options(self) -> Named:
        """The settings, and True for each array."""
        return dict.fromkeys(self.inputs, True) | dict(self.settings)

    def letters(self, name: str, ndim: int) -> str:
        """Of an array that has the mapped axes, which are named by digits."""
        own = _axes.letters(name, ndim - self.mapped, self.options)
        return "".join(map(str, range(self.mapped))) + own


class _Outline:
    """An array's shape, type and strides, which the extension reads as it does NumPy's."""

    ctypes = None

    def __init__(self, shape: Sequence[int], dtype: Any, order: Sequence[int] = ()) -> None:
        self.shape, self.ndim, self.dtype = tuple(shape), len(shape), np.dtype(dtype)
        self.order = tuple(order or range(self.ndim))  # of the axes in memory, outermost first
        steps = {
            axis: self.dtype.itemsize * math.prod(shape[inner] for inner in self.order[at + 1 :])
            for at, axis in enumerate(self.order)
        }
        self.strides = tuple(steps[axis] for axis in range(self.ndim))

    @property
    def __array_struct__(self) -> Any:
        # The view reaches past its memory, so nothing else may see it. Its elements are never read.
        view = np.lib.stride_tricks.as_strided(np.empty(1, self.dtype), self.shape, self.strides)
        return view.__array_struct__


class _Outlines:
    """The `_buffers.Library` that allocates nothing."""

    def dtype(self, name: str) -> Any:
        return jnp.dtype(name)

    def empty(self, like: Array, shape: tuple[int, ...], dtype: Any) -> _Outline:
        return _Outline(shape, dtype)

    def swapped(self, like: Array, shape: tuple[int, ...], dtype: Any, axis: int) -> _Outline:
        return _Outline(shape, dtype, (*range(axis), axis + 1, axis, *range(axis + 2, len(shape))))

    def strides(self, array: _Outline) -> tuple[int, ...]:
        return array.strides

    def draw_seed(self, like: Array) -> int:
        raise ValueError("dropout needs a seed, such as seed=jax.random.key(0)")


_library = _Outlines()


def _outline(call: Pass, name: str, x: Array) -> _Outline:
    shape = x.shape[call.mapped :]
    if name in WIDE_WORDS:
        return _Outline((1,), np.int64)
    if name == "stats" and not call.options.get("heads_first"):  # as forward has stored it
        return _library.swapped(x, shape, x.dtype, len(shape) - 3)
    return _Outline(shape, x.dtype)


def _described(call: Pass, arrays: Sequence[Array], platform: str) -> tuple[Named, bytes]:
    """Check the call. Return an outline of each input and result, and the call as bytes."""
    outlines = {name: _outline(call, name, x) for name, x in zip(call.inputs, arrays, strict=True)}
    if "faults" in call.results:
        outlines["faults"] = _Outline((1,), np.int32)
    q, k, v = outlines["q"], outlines["k"], outlines["v"]
    options = {name: x for name, x in outlines.items() if name in _native.options}
    options = _buffers.seeded(_library, q, options | dict(call.settings))
    requests: Named = {name: x for name, x in outlines.items() if name not in (*options, *"qkv")}
    requests |= {name: True for name in call.results if name != "faults"}
    if call.backward:
        buffers = _buffers.for_backward(_library, q, k, v, requests, options, None)
    else:
        buffers = _buffers.for_forward(_library, q, k, v, requests, options)
    names = (*call.inputs, *["zeros"] * ("faults" in call.results), *call.results)
    names = tuple("unused" if name == "v" and call.v_is_k else name for name in names)
    frozen = _native.xla_freeze(call.backward, q, k, v, buffers, options, _DEVICES[platform], names)
    return outlines | buffers, frozen


def result_outlines(call: Pass, arrays: Sequence[Array]) -> list[_Outline]:
    """Without the mapped axes."""
    outlines, _ = _described(call, arrays, "cpu")
    return [outlines[name] for name in call.results]


def _result_types(*types: Any, call: Pass) -> list[Any]:
    whole = types[0].sharding.update(spec=jax.P())
    return [
        types[0].update(shape=x.shape, dtype=x.dtype, sharding=whole, weak_type=False)
        for x in result_outlines(call, types)
    ]


def _custom_call(platform: str, *arrays: Array, call: Pass) -> Sequence[Array]:
    outlines, frozen = _described(call, arrays, platform)
    index = 0 if platform == "cpu" else jax.local_devices(backend=platform)[0].local_hardware_id
    workspace = _Outline((_native.xla_workspace_size(frozen, index),), np.uint8)
    results = [*(outlines[name] for name in call.results), workspace]
    orders = [outlines[name].order for name in call.inputs]
    aliases = {}
    if "faults" in call.results:  # a run only sets bits
        aliases[len(arrays)] = call.results.index("faults")
        arrays, orders = (*arrays, jnp.zeros(1, jnp.int32)), [*orders, (0,)]
    run = jax.ffi.ffi_call(
        "rapt_attention",
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
        input_layouts=orders,
        output_layouts=[x.order for x in results],
        input_output_aliases=aliases,
    )
    return run(*arrays, call=frozen)[:-1]


primitive = Primitive("rapt_attention")
primitive.multiple_results = True
primitive.def_abstract_eval(_result_types)
primitive.def_impl(jax.jit(primitive.bind, static_argnames="call"))
for _platform, _name in (("cpu", "cpu"), ("cuda", "CUDA")):
    jax.ffi.register_ffi_target("rapt_attention", _native.xla_handler, platform=_name)
    _rule = mlir.lower_fun(partial(_custom_call, _platform), multiple_results=True)
    mlir.register_lowering(primitive, _rule, platform=_platform)
