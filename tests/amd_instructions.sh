#!/bin/sh
# usage: amd_instructions.sh RAPT OBJDUMP, with a compiler for gfx950.
# Compiles forward strictly, and requires each card's own matrix instruction and no other.
set -eu
rapt=$1 objdump=$2
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT

while read -r arch type expected; do
    "$rapt" compile --strict --arch "$arch" --dtype "$type" --len 4096 --dim 128 --causal \
        --match 'portable-fwd*' --dump "$folder/$arch-$type" | tail -n 1
    found=$("$objdump" -d "$folder/$arch-$type"/*.hsaco | grep -Eo 'v_(mfma|wmma)\w+' | sort -u)
    [ "$found" = "$expected" ] || { echo "$type on $arch has '$found', not $expected"; exit 1; }
done <<'END'
gfx90a  fp16     v_mfma_f32_16x16x4f32
gfx942  e4m3     v_mfma_f32_16x16x32_fp8_fp8
gfx942  e4m3fnuz v_mfma_f32_16x16x32_fp8_fp8
gfx950  bf16     v_mfma_f32_16x16x32_bf16
gfx950  e4m3     v_mfma_f32_16x16x128_f8f6f4
gfx950  e4m3fnuz v_mfma_f32_16x16x128_f8f6f4
gfx1201 e4m3     v_wmma_f32_16x16x16_fp8_fp8
gfx1201 e4m3fnuz v_wmma_f32_16x16x16_fp8_fp8
END
