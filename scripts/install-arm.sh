#!/usr/bin/env bash
# Build in DIR an aarch64 Python with the tests' packages. DIR/python runs it under qemu-user.
#
# Needs Linux, micromamba, qemu-aarch64 and 6 GB: torch's wheel for aarch64 brings CUDA's libraries.
set -euo pipefail

if [[ $# -ne 1 || $1 == -* ]]; then
    echo "usage: $0 DIR" >&2
    exit 2
fi
for program in micromamba qemu-aarch64; do
    if ! command -v "$program" >/dev/null; then
        echo "$0: $program is missing; install micromamba and qemu-user" >&2
        exit 2
    fi
done

prefix=$(realpath -m "$1")
project=$(realpath "$(dirname "$0")/..")
micromamba create --quiet --yes --prefix "$prefix" --platform linux-aarch64 \
    --override-channels --channel conda-forge python=3.11 sysroot_linux-aarch64=2.34
platforms=(--platform manylinux2014_aarch64)
for glibc in {17..34}; do
    platforms+=(--platform "manylinux_2_${glibc}_aarch64")
done
"${PYTHON:-python3}" -m pip install --quiet --upgrade --only-binary :all: --python-version 3.11 \
    "${platforms[@]}" --target "$prefix/wheels" --constraint "$project/constraints.txt" \
    "$project" pytest
rm -r "$prefix"/wheels/{mtp,mtp_kernels} # The tests take the checkout's.

# A Neoverse N1 has the dot-product instructions. torch and Numba look for them in these files, and
# would otherwise read the host's.
root=$prefix/aarch64-conda-linux-gnu/sysroot
mkdir -p "$root/proc"
for ((cpu = 0; cpu < $(nproc --all); cpu++)); do
    registers=$root/sys/devices/system/cpu/cpu$cpu/regs/identification
    mkdir -p "$registers"
    echo 0x00000000414fd0c1 >"$registers/midr_el1"
    printf '%s\t: %s\n' processor "$cpu" Features "fp asimd atomics fphp asimdhp cpuid asimdrdm asimddp" \
        "CPU implementer" 0x41 "CPU architecture" 8 "CPU variant" 0x4 "CPU part" 0xd0c "CPU revision" 1
    echo
done >"$root/proc/cpuinfo"

cat >"$prefix/python" <<END
#!/bin/sh
export PYTHONPATH="$project:$project/kernels:$prefix/wheels" NUMBA_CACHE_DIR="$prefix/numba"
exec qemu-aarch64 -cpu neoverse-n1 -L "$root" "$prefix/bin/python" "\$@"
END
chmod +x "$prefix/python"
