"""Writes a pack as Rapt 0.1.0 did, from the names of its kernels, with one byte of code in each."""

import struct

WORD = 2**64 - 1


def digest(data):
    high = low = 0
    padded = data + bytes(8 - len(data) % 8)
    for word in (len(data), *struct.unpack(f"<{len(padded) // 8}Q", padded), 0):
        low = (low ^ word) * 0x9E3779B97F4A7C15 & WORD
        low ^= low >> 32
        high = (high + low + 1) * 0xBF58476D1CE4E5B9 & WORD
        high ^= high >> 29
        low = low + high & WORD
    return struct.pack("<QQ", high, low)


def pack_of(kernels):
    """`kernels` are pairs of an architecture and a name."""
    start = (64 + 176 * len(kernels) + 63) // 64 * 64
    size = start + 64 * len(kernels)
    index = struct.pack("<4Q", size, len(kernels), 0, 0)
    for i, (arch, name) in enumerate(kernels):
        place = (start + 64 * i, 1, 0, arch.encode(), name.encode())
        index += struct.pack("<QQ16s3Q24s96s", i + 1, 0, digest(b"\0"), *place)
    return (b"RAPTPACK" + struct.pack("<Q", 1) + digest(index) + index).ljust(size, b"\0")
