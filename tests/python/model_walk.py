"""Compares "rapt" with eager attention on transformers' model types, each in a process of its own.

`python tests/python/model_walk.py [TYPE...]` prints a line of JSON for each type: its name, and the
verdict of each check on the model and on each of its towers.
"""

import contextlib
import gc
import inspect
import json
import logging
import os
import resource
import signal
import sys
import traceback
import warnings
from unittest import mock

import torch
import transformers

import rapt
import rapt.transformers
import tiny_models

CPU_SECONDS, EXTRA_BYTES = 20, 3 << 30
LENGTHS = (5, 1, 8)  # of the packed documents
# Their eager attention reports the weights that it would have without its sinks.
WEIGHTS_WITHOUT_SINKS = ("granite_swa", "granitemoe_swa")
# Their recurrent layers carry padding into real tokens. Eager attention gives a row that sees no
# key the mean of all values, later ones too, where "sdpa" and Rapt give it zeros.
PADDING_REACHES_TOKENS = ("recurrent_gemma",)
MATCHED, REFUSED = "matched", "refused"


def run(model, implementation, inputs, **more):
    for module in model.modules():
        config = getattr(module, "config", None)
        if isinstance(config, transformers.PreTrainedConfig):
            config._attn_implementation = implementation
    torch.manual_seed(0)
    copies = {name: x.clone() if torch.is_tensor(x) else x for name, x in inputs.items()}
    return model(**copies, **more)


def tensors_of(result, name="output"):
    if torch.is_tensor(result):
        return {name: result} if result.is_floating_point() else {}
    if not isinstance(result, (dict, list, tuple)):
        return {}
    items = result.items() if isinstance(result, dict) else enumerate(result)
    return {k: x for key, item in items for k, x in tensors_of(item, f"{name}.{key}").items()}


def assert_close(got, expected, name):
    assert got.shape == expected.shape, f"{name} has shape {got.shape}, not {expected.shape}"
    known = expected.isfinite()
    size = expected.detach().where(known, 0).norm().clamp(min=1e-6)
    error = (got.detach() - expected.detach()).masked_fill_(~known, 0).norm() / size
    assert error < 1e-3, f"{name} is off by {error:.1e}"


def assert_same(got, expected):
    assert expected, "the model returned no tensor"
    for name, x in expected.items():
        assert name in got, f"{name} is missing"
        assert_close(got[name], x, name)


class EagerFailsError(Exception):
    """There is nothing to compare with."""


def eager(model, inputs, **more):
    try:
        result = tensors_of(run(model, "eager", inputs, **more))
    except Exception as error:
        raise EagerFailsError(describe(error)) from None
    if not result or any(x.isnan().any() for x in result.values()):
        raise EagerFailsError("no tensor, or NaN")
    return result


def eager_outputs(model, inputs):
    """BridgeTower returns eager attention's weights unasked."""
    return {name: x for name, x in eager(model, inputs).items() if "attentions" not in name}


def check_plain(model, inputs):
    expected = eager_outputs(model, inputs)
    assert_same(tensors_of(run(model, "rapt", inputs)), expected)


def check_weights(model, inputs):
    with torch.enable_grad():
        # Eager attention's graph is let go, so that both runs have the same room.
        expected = {
            name: x.detach().requires_grad_(x.requires_grad)
            for name, x in eager(model, inputs, output_attentions=True).items()
        }
        got = tensors_of(run(model, "rapt", inputs, output_attentions=True))
    detached = [
        name for name, x in got.items() if x.requires_grad < expected.get(name, x).requires_grad
    ]
    assert not detached, f"{detached[0]} has no gradient"
    if model.config.model_type in WEIGHTS_WITHOUT_SINKS:
        got |= {name: x / x.sum(-1, True) for name, x in got.items() if "attentions" in name}
    assert_same(got, expected)


def tokens_of(inputs):
    return inputs.get("input_ids", inputs.get("inputs_embeds"))


def check_padded(model, inputs):
    """One row is padded on the right. The other is on the left, if each token has a result."""
    mask = torch.ones(tokens_of(inputs).shape[:2], dtype=torch.long)
    mask[0, -3:] = 0
    for left in (4, 0):
        mask[1] = torch.arange(mask.shape[1]) >= left
        masks = {"attention_mask": mask}
        if "decoder_input_ids" in inputs and inputs["decoder_input_ids"].shape == mask.shape:
            sees_prompt = hasattr(model.config, "canvas_length")  # then its mask covers both
            masks["decoder_attention_mask"] = mask.repeat(1, 2) if sees_prompt else mask
        expected = eager_outputs(model, inputs | masks)
        real = {name: mask.bool() for name, x in expected.items() if x.shape[:2] == mask.shape}
        if real:
            break
    real = real or dict.fromkeys(expected, ...)
    got = tensors_of(run(model, "rapt", inputs | masks))
    if model.config.model_type in PADDING_REACHES_TOKENS:
        expected = tensors_of(run(model, "sdpa", inputs | masks))
    assert_same(*({name: x[name][at] for name, at in real.items()} for x in (got, expected)))


def check_padded_signal(model, inputs):
    sound = inputs.get("input_values", inputs.get("input_features"))
    if sound is None:
        raise EagerFailsError("no axis to pad")
    length = sound.shape[1] if sound.shape[1] == tiny_models.FRAMES else sound.shape[-1]
    mask = torch.arange(length) < torch.tensor([[length], [length - length // 8]])
    check_plain(model, inputs | {"attention_mask": mask.long()})


def packed_batch(ids, with_offsets):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets)
    batch = collator([{"input_ids": part} for part in ids.split(LENGTHS)])
    del batch["labels"]
    return batch


def check_packed(model, inputs, with_offsets):
    """Each document gets what eager attention gives it alone."""
    ids = inputs["input_ids"][0]
    batch = packed_batch(ids, with_offsets)
    others = {name: x[:1] for name, x in inputs.items() if name != "input_ids"}
    name = next(iter(eager(model, batch | others)))
    got = tensors_of(run(model, "rapt", batch | others))[name]
    if got.shape[:2] != (1, len(ids)):
        raise EagerFailsError("no result for each token")
    alone = [
        eager(model, {"input_ids": part[None], "position_ids": torch.arange(len(part))[None]})[name]
        for part in ids.split(LENGTHS)
    ]
    with contextlib.suppress(AssertionError):
        return assert_close(got, torch.cat(alone, 1), name)
    # Some models count positions, or break ties among keys, by the whole row. Then the first
    # document must match, and the others must not depend on it.
    first = LENGTHS[0]
    try:
        assert_close(got[:, :first], alone[0], "the first document")
    except AssertionError:
        row = eager(model, packed_batch(ids, with_offsets=True), use_cache=False)[name]
        assert_close(got[:, :first], row[:, :first], "the first document")
    batch["input_ids"][:, :first] += 1
    changed = tensors_of(run(model, "rapt", batch | others))[name]
    assert_close(changed[:, first:], got[:, first:], "after a change to the first, the rest")
    return "apart"


def describe(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:200]
    return f"{type(error).__name__}: {text} ({os.path.basename(place.filename)}:{place.lineno})"


def verdict(check, *arguments):
    try:
        return check(*arguments) or MATCHED
    except EagerFailsError as error:
        return f"no reference: {error}"
    except rapt.UnsupportedError as error:
        return f"{REFUSED}: {error}"
    except Exception as error:
        return f"FAILED: {describe(error)}"


def has_reference(result):
    return not result.startswith("no reference")


def check_part(model, is_tower):
    found = {}
    text = tiny_models.text_inputs(model)
    if text and has_reference(found.setdefault("text", verdict(check_plain, model, text))):
        found["weights"] = verdict(check_weights, model, text)
        found["padded"] = verdict(check_padded, model, text)
        if "input_ids" in text and not is_tower:
            found["positions"] = verdict(check_packed, model, text, False)
            found["offsets"] = verdict(check_packed, model, text, True)
    for make_inputs in tiny_models.media_inputs(model):
        try:
            inputs = make_inputs()
        except Exception:
            continue  # a wrong guess
        result = verdict(check_plain, model, inputs)
        found.setdefault("media", result)
        if has_reference(result):
            found["media"] = result
            if "input_ids" in inputs:
                found["media padded"] = verdict(check_padded, model, inputs)
            elif "attention_mask" in inspect.signature(model.forward).parameters:
                found["media padded"] = verdict(check_padded_signal, model, inputs)
            if "weights" not in found and not is_tower:
                found["media weights"] = verdict(check_weights, model, inputs)
            break
    return found


def check_model(model):
    """The model, and each of its towers that those inputs did not reach."""
    towers, reached = {}, set()
    for name, module in model.named_modules():
        if name and isinstance(module, transformers.PreTrainedModel):
            towers[name] = module
            module.register_forward_hook(lambda *_, name=name: reached.add(name))
    found = check_part(model, is_tower=False)
    if not any(map(has_reference, found.values())):
        reached.clear()
    for name, tower in towers.items():
        if name not in reached:
            found |= {f"{name} {check}": x for check, x in check_part(tower, True).items()}
    return found


@torch.no_grad()
def check_type(model_type):
    try:
        cls = tiny_models.model_class(model_type)
    except Exception as error:
        return {"build": f"no reference: {describe(error)}"}
    first = None
    for make_config in tiny_models.configs(model_type):
        try:
            model = tiny_models.build(cls, make_config, "rapt")
        except Exception as error:
            first = first or {"build": f"no reference: {describe(error)}"}
            with contextlib.suppress(Exception):
                tiny_models.build(cls, make_config, "eager")
                return {"build": f"FAILED: {describe(error)}"}
            continue
        with mock.patch.object(rapt, "attention", wraps=rapt.attention) as attention:
            found = check_model(model) or {"inputs": "no reference: none could be guessed"}
        if any(map(has_reference, found.values())):
            return found | {"attention": "Rapt's" if attention.called else "its own, or none"}
        first = first or found
    return first


def check_in_child(model_type):
    """A fork shares this process's imports, and can be given limits of its own."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            with open("/proc/self/statm") as pages:
                size = int(pages.read().split()[0]) * resource.getpagesize() + EXTRA_BYTES
            resource.setrlimit(resource.RLIMIT_AS, (size, size))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 1))
            os.write(writer, json.dumps(check_type(model_type)).encode())
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        report = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == -signal.SIGXCPU:
        return {"time": f"no reference: not done in {CPU_SECONDS} s"}
    return json.loads(report) if report else {"process": f"FAILED: ended with status {status}"}


def main(model_types):
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    rapt.transformers.register()
    check_type("llama")  # imports what every child needs
    gc.freeze()
    for model_type in model_types or tiny_models.model_types():
        print(json.dumps([model_type, check_in_child(model_type)]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
