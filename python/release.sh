#!/usr/bin/env bash
# Builds dist/: an sdist, and a wheel that embeds the common kernels for the usual GPUs.
#
# It needs a C compiler, CMake, make and no GPU:
#
#     pip install build abi3audit auditwheel patchelf
#
# The wheel is tagged for the oldest C library that it can use, so build on an old one.
set -euo pipefail
cd "$(dirname "$0")/.."

architectures=${RAPT_ARCHITECTURES:-sm_80,sm_86,sm_90,gfx942}
largest_wheel=30000000
work=$PWD/build-release

# The compilers are pinned, since their versions decide the kernels' speed. Drivers for CUDA 12 and 13
# both load what NVRTC 12 compiles.
nvrtc=12.8.93
[[ -d $work/nvrtc-$nvrtc ]] ||
    python3 -m pip install -q --target "$work/nvrtc-$nvrtc" "nvidia-cuda-nvrtc-cu12==$nvrtc"
export RAPT_NVRTC=$work/nvrtc-$nvrtc/nvidia/cuda_nvrtc/lib/libnvrtc.so.12
make build/tools/clang-20 VENV="$work/venv"
export RAPT_CLANG=$PWD/build/tools/clang-20/clang
unset RAPT_HIPRTC RAPT_KERNELS RAPT_TUNING RAPT_LINE_INFO RAPT_TRAP_STUCK

cmake -B "$work/tool"
cmake --build "$work/tool" --target rapt_cli --parallel "$(nproc)"
"$work/tool/rapt" compile --strict --arch "$architectures" -o "$work/common.pack"

rm -rf "$work/built" "$work/checked"
python3 -m build --outdir "$work/built" -C "cmake.define.RAPT_EMBED_PACK=$work/common.pack"
python3 -m auditwheel repair --wheel-dir "$work/checked" "$work"/built/*.whl
wheel=$(echo "$work"/checked/*.whl)
python3 -m abi3audit --strict --summary "$wheel"

size=$(stat --format %s "$wheel")
if ((size >= largest_wheel)); then
    echo "release.sh: $wheel has $size bytes; the limit is $largest_wheel" >&2
    exit 1
fi
mkdir -p dist
cp "$wheel" "$work"/built/*.tar.gz dist
echo "dist/$(basename "$wheel"): $size bytes, with kernels for $architectures"
