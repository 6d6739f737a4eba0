"""Lists of indices, as other libraries give them, turned into boolean tables."""

import torch
from torch import Tensor


def marked(places: Tensor, listed: Tensor, size: int) -> Tensor:
    """Along the last axis, which of `size` places are among those that are `listed`."""
    spare = torch.where(listed, places, size).long()
    return listed.new_zeros(*spare.shape[:-1], size + 1).scatter(-1, spare, True)[..., :size]


def within_counts(counts: Tensor, indices: Tensor) -> Tensor:
    """Which entries of each list come before its count."""
    return torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
