#!/bin/sh
# Compiles common variants for every architecture with no GPU, and fails on a spill or a serialised
# wgmma. RAPT_SLOW=1 compiles all of them, not a sample.
set -eu
compile() {
    rapt=$1 jobs=$2
    shift 2
    "$rapt" compile --strict --jobs "$jobs" "$@"
}
# These have tilings of their own, so more of their portable kernels are compiled.
tight=sm_86,sm_100,sm_120
others=sm_80,sm_89,gfx90a,gfx942,gfx950,gfx1100,gfx1201
if [ "${RAPT_SLOW:-}" = 1 ]; then
    compile "$@" --arch "sm_90,$tight,$others"
else
    compile "$@" --arch sm_90 --only 'bf16-*'
    compile "$@" --arch sm_90 --match 'hopper*' bench/scorecard.tsv --only 'd512:fwd,dropout,fp8-d128'
    compile "$@" --arch sm_90 --match 'hopper_[bd]*' bench/scorecard.tsv --only bias-grad
    compile "$@" --arch "$others" --len 4096 --dim 128 --causal
    compile "$@" --arch "$tight" --len 4096 --dim 128 --causal --match '[!p]*'
    compile "$@" --arch "$tight" --match 'portable*' --only 'bf16-d128-*'
fi
compile "$@" --arch sm_90 --match 'hopper*' --len 1024 --dim 80
compile "$@" --arch sm_90 --kernels family=wide --match 'wide*' --passes bwd --dim 512
compile "$@" --arch sm_90 --kernels family=wide --match 'wide*scores*' --passes bwd --dim 256 --softcap 30
lists='--arch sm_90 --len 4k --dim 128 --indices 4 --kernels family=lists'
compile "$@" $lists --key-block 64 --match 'lists*'
compile "$@" $lists --key-block 128 --match 'lists_*ward*'
latent='--arch sm_90 --heads-q 128 --heads-kv 1 --dim-qk 576 --dim-v 512 --v-in-k'
compile "$@" $latent --match 'latent*' --indices 2048
compile "$@" $latent --match 'latent_forward*' --passes fwd --page 64
compile "$@" $latent --match 'latent_forward*' --passes fwd --page 64 --indices 2048 --fp8-rows 656
compile "$@" --arch sm_90 --match 'brief*' --batch 384 --len 384 --dim 32 --bias 1xHxQxK
compile "$@" --arch sm_90,sm_120 --match 'brief*' --batch 4096 --len 49 --dim 32 --bias 1xHxQxK
compile "$@" --arch sm_80,sm_90 --match 'brief*' --batch 4096 --len 16
compile "$@" --arch sm_90,gfx942 --match 'prefix*' --batch 2 --page 16 --shared-prefix 512
compile "$@" --arch sm_90,gfx942 --match '*fn*' --passes fwd --score-mod 'score + t[q_idx - kv_idx]' \
    --mask-mod 'q_idx >= kv_idx' --captured t:bf16:1k

blackwell() {
    compile "$@" --kernels family=blackwell --match 'blackwell_*ward*'
}
rm -rf build/blackwell-kernels
blackwell "$@" --arch sm_100 --dim 128 --causal --dump build/blackwell-kernels
python tests/blackwell_budget.py build/blackwell-kernels
if [ "${RAPT_SLOW:-}" = 1 ]; then
    blackwell "$@" --arch sm_100,sm_103 cli/tune/blackwell_checks.tsv
else
    blackwell "$@" --arch sm_103 cli/tune/blackwell_checks.tsv --only pages-of-256,softcap:bwd
fi

# These spill a few words outside their inner loops, so they are held only to unserialised products.
report=$("$1" compile --jobs "$2" --dump build/full-kernels --arch sm_90 --match 'hopper_forward*' \
    bench/scorecard.tsv --only fp8-d256,bias,dit-72 2>&1)
echo "$report"
case $report in *SLOWED*) exit 1 ;; esac
