#!/bin/sh
# usage: hiprtc.sh RAPT ROCM_LIBRARIES CLANG_FOLDER
# Checks where hiprtc is found and when it is preferred, and compiles the main variants with it. It
# fails on a spill. RAPT_SLOW=1 compiles all the common variants for gfx942.
set -eu
rapt=$1 rocm=$2 clang_folder=$3
unset RAPT_CLANG RAPT_HIPRTC RAPT_HIP_RUNTIME ROCM_PATH CONDA_PREFIX
VIRTUAL_ENV=$(mktemp -d)
export VIRTUAL_ENV
trap 'rm -r "$VIRTUAL_ENV"' EXIT

compile() {
    "$rapt" compile --strict "$@"
}
# The first argument is the PATH.
finds() {
    env PATH="$1" "$rapt" info | grep "^hip compiler: $2"
}

# PyTorch's wheel keeps the libraries in torch/lib.
torch=$VIRTUAL_ENV/lib/python3.12/site-packages/torch
mkdir -p "$torch"
ln -s "$rocm" "$torch/lib"

# This one is from ROCm 6.3, and so yields to any clang.
finds "$clang_folder" '.*clang version'
if [ ! -e /opt/rocm ]; then
    finds /nonexistent "hiprtc with comgr 2.*$torch"
    env PATH=/nonexistent "$rapt" compile --strict --arch gfx942 --len 64 --match merge
fi

export RAPT_HIPRTC="$rocm/libhiprtc.so"
[ "${RAPT_SLOW:-}" != 1 ] || compile --arch gfx942
compile --arch gfx942 --len 4096 --dim 128 --causal
compile --arch gfx942,gfx1100,gfx1201 --dtype e4m3 --len 4096 --dim 128 --match 'portable-fwd*'
compile --arch gfx942 --len 1 --len-k 4096 --dim 128 --passes fwd --match 'decode*' \
    --score-mod 'score + t[q_idx - kv_idx]' --captured t:bf16:1k
compile --arch gfx950 --len 64 2>&1 | grep 'cannot compile for gfx950'
compile --arch gfx1153 --len 64 --match merge 2>&1 | grep '1/1 *gfx11-generic'
RAPT_CLANG=$clang_folder/clang finds "$PATH" 'RAPT_HIPRTC and RAPT_CLANG are both set'
RAPT_HIPRTC=libm.so.6 finds "$PATH" 'RAPT_HIPRTC is libm.so.6, which is not hiprtc'
unset RAPT_HIPRTC

# A runtime and a comgr that stand for a later ROCm's, named with no version as in that wheel.
rm "$torch/lib"
mkdir "$torch/lib"
ln -s "$rocm/libhiprtc.so" "$rocm"/libstdc++.so.* "$rocm"/libnuma.so.* "$torch/lib"
"${CC:-cc}" -shared -fPIC -xc -o "$torch/lib/libamdhip64.so" - <<'END'
void amd_comgr_get_version(long *major, long *minor) { *major = 3, *minor = 0; }
void amd_comgr_get_isa_count(void) {}
void amd_comgr_get_isa_name(void) {}
END
finds "$clang_folder" '.*clang version'
cp "$torch/lib/libamdhip64.so" "$torch/lib/libamd_comgr.so"
finds "$clang_folder" 'hiprtc with comgr 3.0'
