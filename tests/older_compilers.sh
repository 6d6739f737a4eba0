#!/bin/sh
# usage: older_compilers.sh RAPT JOBS CLANG NVRTC_FOLDER...
# Compiles the main variants with the oldest clang that Rapt takes, and with the NVRTC of PyTorch's
# builds for CUDA 12. It fails on a spill or a serialised wgmma. RAPT_SLOW=1 compiles all the common
# variants of a release's pack.
set -eu
rapt=$1 jobs=$2 clang=$3
shift 3
compile() {
    "$rapt" compile --strict --jobs "$jobs" "$@"
}
export RAPT_CLANG="$clang"
compile --arch gfx942,gfx1100,gfx1201 --len 4096 --dim 128 --causal
compile --arch gfx942 --len 1 --len-k 4096 --dim 128 --dtype fp16 --passes fwd --match 'decode*'

for folder; do
    export RAPT_NVRTC="$folder/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
    "$rapt" info | grep '^cuda compiler'
    if [ "${RAPT_SLOW:-}" = 1 ]; then
        compile --arch sm_80,sm_86,sm_90
    else
        compile --arch sm_90 --match 'hopper_[fb]*' --only 'bf16-d*-causal-dense-g1'
        compile --arch sm_90 --match 'decode*' --len 4 --len-k 4096 --heads 64 --heads-kv 4 --dim 128 \
            --passes fwd
        compile --arch sm_80 --len 4096 --dim 128 --causal --match 'portable-[fb]wd*'
    fi
done

# Only the last of them knows sm_100.
compile --arch sm_100 --kernels family=blackwell --dim 128 --causal --match 'blackwell_*ward*'

# The last of them knows sm_120, but not sm_121.
compile --arch sm_121 --len 64 --match merge | grep sm_120
