"""A stand-in for a group of ranks, whose ranks are threads."""

import threading

import torch


class Threads:
    def __init__(self, rank, parts, barrier):
        self.rank_in_group, self.parts, self.barrier = rank, parts, barrier

    @classmethod
    def of(cls, size):
        parts, barrier = [None] * size, threading.Barrier(size, timeout=300)
        return [cls(rank, parts, barrier) for rank in range(size)]

    def exchange(self, part):
        self.parts[self.rank_in_group] = part
        self.barrier.wait()
        parts = list(self.parts)
        self.barrier.wait()
        return parts

    def all_gather(self, part, dim):
        return torch.cat(self.exchange(part), dim)

    def reduce_scatter(self, whole, dim):
        return sum(self.exchange(whole)).chunk(len(self.parts), dim)[self.rank_in_group]
