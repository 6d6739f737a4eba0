"""Python score and mask functions under torch.compile.

The compiler itself follows a function, on tensors of one element, and so finds and guards all that
it captures. The graph that it records starts with `_arguments` and ends with `_attend`. When that
graph is run or traced again, the first gives symbols, and the second prints what became of them.
"""

from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import get_current_node

from rapt import _functions
from rapt._memo import without_memo
from rapt._types import Named
from rapt.torch import _calls, _meanings, _mods


@torch.compiler.allow_in_graph
def _arguments(q: Tensor) -> tuple[Any, ...]:
    if get_current_node() is None:
        return _meanings.arguments()
    return tuple(q.new_zeros(1, dtype=dtype) for dtype in (torch.float32, *[torch.int32] * 4))


@torch.compiler.allow_in_graph
def _attend(
    q: Tensor, k: Tensor, v: Tensor, score: Any, results: Named, extras: Any, options: Named
) -> Any:
    if isinstance(score, Tensor):
        # Only the results' shapes are asked for, and whether they need gradients.
        options = {
            name: x
            for name, x in options.items()
            if name != "captured" and not name.endswith("_mod")
        }
        learns = getattr(results.get("score_mod"), "requires_grad", False)
        q = q + results["score_mod"].sum().to(q.dtype) if learns else q
    else:
        options = _functions.with_traced(dict(options), _mods.of_results(q, results))
    return _calls.attention(q, k, v, tuple(extras), _functions.expanded(q, options))


def attention(q: Tensor, k: Tensor, v: Tensor, extras: tuple[str, ...], options: Named) -> Any:
    given = _arguments(q)
    results = _mods.call_each(options, given)
    rest = {name: x for name, x in without_memo(options).items() if name not in results}
    return _attend(q, k, v, given[0], results, extras, rest)
