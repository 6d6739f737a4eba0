"""Has Triton compile one product for sm_100, which needs no GPU, and interprets the PTX. Where the
operands lie in shared and tensor memory, and the descriptors, are then Triton's work alone."""

import operator
import re
from typing import NamedTuple

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import blackwell

THREADS = 128
SHARED_BYTES = 1 << 16


@gluon.jit
def load_rows(pointer, width: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, width], [32, 1], [4, 1], [0, 1])
    rows = gl.arange(0, 128, gl.SliceLayout(1, layout))[:, None]
    return gl.load(pointer + rows * width + gl.arange(0, width, gl.SliceLayout(0, layout))[None, :])


@gluon.jit
def share(pointer, width: gl.constexpr):
    element: gl.constexpr = pointer.dtype.element_ty
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([128, width], element)
    return gl.allocate_shared_memory(element, [128, width], layout, load_rows(pointer, width))


@gluon.jit
def product(a, b, out, a_form: gl.constexpr, b_form: gl.constexpr, width: gl.constexpr):
    if a_form == "held":
        held: gl.constexpr = blackwell.TensorMemoryLayout((128, 128), col_stride=1)
        left = blackwell.allocate_tensor_memory(
            a.dtype.element_ty, [128, 128], held, load_rows(a, 128)
        )
    elif a_form == "across":
        left = share(a, 128).permute((1, 0))
    else:
        left = share(a, 128)
    right = share(b, width) if b_form == "across" else share(b, 128).permute((1, 0))
    summed: gl.constexpr = blackwell.TensorMemoryLayout((128, width), col_stride=1)
    total = blackwell.allocate_tensor_memory(gl.float32, [128, width], summed)
    blackwell.tcgen05_mma(left, right, total, use_acc=False)
    layout: gl.constexpr = gl.BlockedLayout([1, width], [32, 1], [4, 1], [0, 1])
    rows = gl.arange(0, 128, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
    gl.store(out + rows * width + columns, total.load(layout))


def compile_product(element, **constants):
    signature = {"a": f"*{element}", "b": f"*{element}", "out": "*fp32"}
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {(n,): [["tt.divisibility", 16]] for n in range(3)}
    source = GluonASTSource(product, signature, constants, aligned)
    target = GPUTarget("cuda", 100, 32)
    return triton.compile(source, target=target, options={"num_warps": THREADS // 32}).asm["ptx"]


class Product(NamedTuple):
    fp8: int
    held: int
    sum: int
    a: int
    b: int
    instruction: int
    add: int


def signed_field(x, first, count):
    field = (x >> first) % (1 << count)
    return field - (field >> (count - 1) << count)


ARITHMETIC = {
    "mov": lambda x: x,
    "cvt.u64.u32": lambda x: x,
    "ld.param": lambda x: x,
    "add": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr.u32": operator.rshift,
    "mul.wide.u32": operator.mul,
    "mad.wide.u32": lambda x, y, z: x * y + z,
    "bfe.u32": lambda x, first, count: (x >> first) % (1 << count),
    "bfe.s32": np.frompyfunc(signed_field, 3, 1),
    "selp": lambda x, y, which: np.where(which != 0, x, y),
    "setp.eq": operator.eq,
    "setp.ne": operator.ne,
    "setp.lt.u32": operator.lt,
    "shfl.sync.idx": lambda x, lane, *_: x[np.arange(THREADS) // 32 * 32 + lane.astype(int)],
}
# All threads run in step, and only thread 0 issues, so these have nothing to do.
IDLE = ("bar.", "bra", "fence.", "ret", "tcgen05.wait", "tcgen05.relinquish", "tcgen05.dealloc")


class Interpreter:
    """Runs straight-line PTX. `multiply(shared, tmem, products)` carries out its products."""

    def __init__(self, multiply, *arrays):
        words = [array.view(np.uint32).ravel() for array in arrays]
        self.starts = np.cumsum([0, *map(len, words)])
        self.multiply, self.products = multiply, []
        self.memory = {
            "global": np.concatenate(words),
            "shared": np.zeros(SHARED_BYTES // 4, np.uint32),
        }
        self.tmem = np.zeros((THREADS, 512), np.uint32)
        self.values = {f"product_param_{n}": 4 * int(at) for n, at in enumerate(self.starts)}
        self.values |= {"%tid.x": np.arange(THREADS), "global_smem": 0}

    def array(self, n):
        return self.memory["global"][self.starts[n] : self.starts[n + 1]]

    def value(self, text):
        terms = (term.strip() for term in text.strip("[]").split("+"))
        total = sum(self.values[t] if t in self.values else int(t, 0) for t in terms)
        return np.broadcast_to(total, THREADS).astype(object)

    def assign(self, name, x):
        bits = 1 if name.startswith("%p") else 64 if name.startswith("%rd") else 32
        self.values[name] = np.array([int(each) % (1 << bits) for each in x], object)

    def move(self, loads, memory, places, registers):
        for n, name in enumerate(re.findall(r"%\w+", registers)):
            at = (*places[:-1], places[-1] + n)
            if loads:
                self.assign(name, memory[at])
            else:
                memory[at] = self.value(name)

    def access(self, name, operands):
        loads = "ld" in name.split(".")
        address, registers = operands[::-1] if loads else operands
        at = self.value(address).astype(np.int64)
        if not name.startswith("tcgen05"):
            self.move(loads, self.memory[name.split(".")[1]], [at // 4], registers)
            return
        assert "32x32b" in name
        if loads:
            self.multiply(self.memory["shared"], self.tmem, self.products)
        self.move(loads, self.tmem, [(at >> 16) + np.arange(THREADS) % 32, at % 65536], registers)

    def step(self, name, operands):
        computes = [f for start, f in ARITHMETIC.items() if f"{name}.".startswith(f"{start}.")]
        if computes:
            self.assign(operands[0], computes[0](*map(self.value, operands[1:])))
        elif name.startswith("tcgen05.mma"):
            fp8, held = name.endswith("f8f6f4"), operands[1].startswith("[")
            self.products.append(Product(fp8, held, *(self.value(x)[0] for x in operands)))
        elif name.startswith(("ld.", "st.", "tcgen05.ld", "tcgen05.st")):
            self.access(name, operands)
        else:
            # An allocation starts at column 0, which is what shared memory holds already.
            assert name.startswith((*IDLE, "elect.", "tcgen05.alloc")), f"no model of {name}"

    def run(self, ptx):
        body = re.sub(r"//.*", "", ptx[ptx.index(".reqntid") : ptx.index("ret;")])
        for name, rest in re.findall(r"^\s*(?:@\S+ )?([a-z][\w.:]+)\s*(.*);", body, re.MULTILINE):
            self.step(name, re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest))
