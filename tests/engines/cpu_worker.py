"""vLLM's CPU worker, with PyTorch in place of the compiled bookkeeping. There are no drafts."""

import torch
from vllm import _cpu_ops
from vllm.model_executor.layers import utils
from vllm.v1.worker.cpu_worker import CPUWorker


def spans(requests, offsets):
    """Each request's row in vLLM's state, and its tokens in the batch."""
    ends = offsets.tolist()
    return [(row, slice(ends[i], ends[i + 1])) for i, row in enumerate(requests.tolist())]


def gather_block_table(table, output, requests, counts, rows):
    for i, row in enumerate(requests.tolist()):
        output[i, : counts[row]] = table[row, : counts[row]]


def compute_slot_mapping(table, slots, requests, offsets, positions, size, enabled, unused):
    slots.fill_(unused)
    for row, tokens in spans(requests, offsets) if enabled else ():
        slots[tokens] = table[row, positions[tokens] // size] * size + positions[tokens] % size


def prepare_prefill_inputs(ids, next_ids, requests, offsets, all_ids, prompt_lengths, done):
    for row, tokens in spans(requests, offsets):
        if done[row] < prompt_lengths[row]:
            ids[tokens] = all_ids[row, done[row] :][: tokens.stop - tokens.start]


def prepare_pos_seq_lens(requests, offsets, done, positions, lengths):
    lengths.zero_()
    for i, (row, tokens) in enumerate(spans(requests, offsets)):
        lengths[i] = done[row] + tokens.stop - tokens.start
        positions[tokens] = torch.arange(done[row], lengths[i])


def combine_sampled_and_draft_tokens(ids, requests, sampled, offsets, lengths, prompt_lengths, *_):
    for i, (row, tokens) in enumerate(spans(requests, offsets)):
        if lengths[i] > prompt_lengths[row]:
            ids[tokens.stop - 1] = sampled[row]
    return offsets[1 : len(requests) + 1].long() - 1


def post_update(requests, done, last, bins, sampled, counts, rejected, offsets, all_ids, totals):
    for i, (row, tokens) in enumerate(spans(requests, offsets)):
        if counts[i]:
            last[row] = all_ids[row, totals[row]] = sampled[i, 0]
            totals[row] += 1
        done[row] += tokens.stop - tokens.start - rejected[i]


def gumbel_sample(logits, *_, **__):
    return logits.argmax(-1)


for function in (
    gather_block_table,
    compute_slot_mapping,
    prepare_prefill_inputs,
    prepare_pos_seq_lens,
    combine_sampled_and_draft_tokens,
    post_update,
    gumbel_sample,
):
    setattr(_cpu_ops, f"{function.__name__}_cpu", function)
torch.ops._C.init_cpu_memory_env = lambda nodes: None
utils.check_cpu_sgl_kernel = lambda *_: False


class Worker(CPUWorker):
    pass
