"""Runs a call so that a stray access shows: every buffer lies between guard bytes, and outputs and
workspace start as NaN."""

import torch

import fp8_rows
import rapt

POISON = 0xFF  # NaN in each float type, -1 as an index, true as a mask
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
LAYOUTS = ("dense", "head_major", "sliced", "inner_stride_2", "misaligned")
GRADIENTS = ("d_q", "d_k", "d_v", "d_bias", "d_sinks")

# compute-sanitizer sees only accesses outside an allocation, so its runs set this to 0.
guard_bytes = 1024


def bits(x):
    return x.view(INTEGERS[x.element_size()])


def poisoned(shape, dtype, layout="dense"):
    """A tensor that holds POISON, as do the gaps between its elements."""
    *outer, inner = shape or (1,)

    def allocate(*sizes):
        return torch.full(sizes, -1, dtype=INTEGERS[dtype.itemsize]).view(dtype)

    if layout == "head_major" and len(outer) > 1:
        return allocate(*outer[:-2], outer[-1], outer[-2], inner).transpose(-2, -3)
    if layout == "sliced":
        return allocate(*outer, inner // 16 * 16 + 32)[..., 16 : 16 + inner]
    if layout == "inner_stride_2":
        return allocate(*outer, 2 * inner)[..., ::2]
    if layout == "misaligned":
        return allocate(torch.Size(shape).numel() + 1)[1:].view(shape)
    return allocate(*outer, inner).view(shape)


def laid_out(x, layout):
    copy = poisoned(x.shape, x.dtype, layout)
    bits(copy).copy_(bits(x))
    return copy


class Memory:
    """The buffers of one call, on its device."""

    def __init__(self, device):
        self.device, self.buffers = device, {}

    def hold(self, name, x):
        """A copy of a host tensor, with the same strides, gaps and alignment."""
        contents = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage())
        image = torch.nn.functional.pad(contents, (guard_bytes, guard_bytes), value=POISON)
        place = (x.shape, x.stride(), x.storage_offset() + guard_bytes // x.element_size())
        held = image.to(self.device, non_blocking=True, copy=True)
        self.buffers[name] = (image, held, x.dtype, place)
        return held.view(x.dtype).as_strided(*place)

    def hold_all(self, named):
        """Of the tensors among a call's arguments, those that it captures too."""
        held = {name: self.hold(name, x) if torch.is_tensor(x) else x for name, x in named.items()}
        return held | (
            {"captured": self.hold_all(named["captured"])} if "captured" in named else {}
        )

    def read(self, written):
        """The buffers that the call may write, on the host. No other byte may have changed."""
        results = {}
        everything = [held for _, held, _, _ in self.buffers.values()]
        copies = iter(torch.cat(everything).cpu().split([len(held) for held in everything]))
        for name, (image, _, dtype, place) in self.buffers.items():
            now = next(copies).clone()
            if name in written:
                view = now.view(dtype).as_strided(*place)
                results[name] = bits(view).clone(memory_format=torch.contiguous_format).view(dtype)
                bits(view).copy_(bits(image.view(dtype).as_strided(*place)))
            if now.numpy().tobytes() != image.numpy().tobytes():
                changed = (now != image).nonzero()
                raise AssertionError(
                    f"stray write to {len(changed)} bytes of {name}'s buffer, "
                    f"the first at byte {int(changed[0]) - guard_bytes}"
                )
        return results


def with_captured(named):
    return named | {f"captured_{name}": x for name, x in named.get("captured", {}).items()}


class Call:
    """Forward, and backward if there is a `d_out`, on host tensors that are copied to a device.

    `extras` names forward's optional outputs, `gradients` those of backward (all by default), and
    `saved` what backward is given of forward's. `layouts` maps an output to one of LAYOUTS.
    """

    def __init__(self, q, k, v, d_out=None, d_lse=None, **options):
        self.extras = options.pop("extras", ("lse",))
        self.saved = options.pop("saved", "stats")
        self.layouts = options.pop("layouts", {})
        self.grad_dtype = options.pop("grad_dtype", None)
        self.workspace_byte = options.pop("workspace_byte", POISON)
        gradients = options.pop("gradients", GRADIENTS)
        self.options = {name: x for name, x in options.items() if x is not None}
        self.inputs = {"q": q, "k": k, "v": v}
        self.d_out, self.d_lse = d_out, d_lse
        given = with_captured(self.inputs | self.options)
        self.gradients = {
            name: given[name[2:]] for name in gradients if name[2:] in given and d_out is not None
        }

    def forward_outputs(self):
        q, k, v, o = *self.inputs.values(), self.options
        rows, heads = q.shape[:-1], q.shape[-2]
        offsets = o.get("q_offsets", o.get("k_offsets"))
        batch = len(offsets) - 1 if offsets is not None else len(q) if q.dim() == 4 else 1
        keys = k.shape[-3] * (o["page_table"].shape[1] if "page_table" in o else 1)
        scores = (*q.shape[:-3], heads, q.shape[-3], keys)
        out_dtype = o.get("out_dtype", torch.bfloat16 if q.element_size() == 1 else q.dtype)
        dim_v = fp8_rows.VALUE_DIM if v.dtype == torch.uint8 else v.shape[-1]
        kinds = {
            "out": ((*rows, dim_v), out_dtype),
            "lse": (rows, torch.float32),
            "stats": ((*rows, 2), torch.float32),
            "max_logit": ((batch, heads), torch.float32),
            "probs": (scores, torch.float32),
            "dropout_mask": (scores, torch.bool),
        }
        names = ("out", *self.extras, *([self.saved] if self.gradients else []))
        return {name: kinds[name] for name in names}

    def launch(self, memory, plan, run, arguments, outputs, options):
        for name, kind in outputs.items():
            options[name] = memory.hold(name, poisoned(*kind, self.layouts.get(name, "dense")))
        for name in [name for name in outputs if name.startswith("d_captured_")]:
            options.setdefault("d_captured", {})[name.removeprefix("d_captured_")] = options.pop(
                name
            )
        kernels, size = plan(*arguments, **options)
        workspace = torch.full((size,), self.workspace_byte, dtype=torch.uint8)
        workspace = memory.hold(f"{run.__name__} workspace", workspace)
        return run(*arguments, workspace=workspace, **options), kernels

    def held_inputs(self, memory):
        """A v that lies in k's own rows, as a latent cache's does, stays there."""
        k, v = self.inputs["k"], self.inputs["v"]
        inside = v.data_ptr() == k.data_ptr() and v.stride() == k.stride()
        if not inside or v.shape[-1] > k.shape[-1] or (v is k and k.dtype != torch.uint8):
            return memory.hold_all(self.inputs)
        held = memory.hold_all({"q": self.inputs["q"], "k": k})
        return held | {"v": held["k"][..., : v.shape[-1]].detach()}

    def run(self, device, kernels=None, backward_kernels=None):
        """Each output by name, on the host, and `kernels`: the names of those that ran."""
        memory = Memory(device)
        inputs = list(self.held_inputs(memory).values())
        options = {"kernels": kernels} | memory.hold_all(self.options)
        outputs = self.forward_outputs()
        written = {*outputs, "faults", *("kv" if "k_new" in options else "")}
        f, names = self.launch(
            memory, rapt.plan_forward, rapt.forward, inputs, outputs, {**options}
        )
        if self.gradients:
            for name in ("out_dtype", "splits"):
                options.pop(name, None)
            options["kernels"] = backward_kernels
            if self.d_lse is not None:
                options["d_lse"] = memory.hold("d_lse", self.d_lse)
            options |= dict.fromkeys(GRADIENTS) | {self.saved: getattr(f, self.saved)}
            arguments = (memory.hold("d_out", self.d_out), *inputs, f.out)
            outputs = {
                name: (x.shape, self.grad_dtype or x.dtype) for name, x in self.gradients.items()
            }
            written |= set(outputs)
            names += self.launch(
                memory, rapt.plan_backward, rapt.backward, arguments, outputs, options
            )[1]
        results = memory.read(written | {"forward workspace", "backward workspace"})
        results = {name: x for name, x in results.items() if "workspace" not in name}
        if "dropout_mask" in results:
            results["dropout_mask"] = bits(results["dropout_mask"]) != 0
        return results | {"kernels": names}

    def run_with_autograd(self, device, kernels=None):
        """The same through rapt.attention."""
        memory = Memory(device)
        given = self.held_inputs(memory) | memory.hold_all(self.options)
        leaves = [with_captured(given)[name[2:]].requires_grad_() for name in self.gradients]
        inputs = [given.pop(name) for name in "qkv"]
        out, lse = rapt.attention(*inputs, return_lse=True, kernels=kernels, **given)
        results = {"out": out, "lse": lse}
        if leaves:
            sources = [out] if self.d_lse is None else [out, lse]
            seeds = [x.to(device) for x in (self.d_out, self.d_lse) if x is not None]
            results |= zip(self.gradients, torch.autograd.grad(sources, leaves, seeds), strict=True)
        return {name: x.detach().cpu() for name, x in results.items()}
