# shellcheck shell=bash
# Sourced by the scripts that build or test wheels: installs compilers and Pythons, and builds with them.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
toolchains=$(realpath -m "${KVCANARY_TOOLCHAINS_DIR:-build/toolchains}")
tools=$toolchains/tools/bin
cross=$toolchains/aarch64
# Nothing is compiled to bytecode on install, since little of it is used. Without a cache, every import would be slow.
unset PYTHONDONTWRITEBYTECODE

say() { echo "ci/$(basename "$0"): $*" >&2; }

# conda_env NAME PACKAGE...: make $toolchains/NAME, unless it was made from the same list.
conda_env() {
  local prefix=$toolchains/$1
  shift
  [[ $(cat "$prefix/.packages" 2>/dev/null) == "$*" ]] && return
  if ! command -v micromamba >/dev/null; then
    say "micromamba is not on PATH, and the compilers and Pythons come from it: see docs/building.md"
    exit 2
  fi
  say "installing $* in $prefix"
  rm -rf "$prefix"
  micromamba create --quiet --yes --no-pyc --override-channels --channel conda-forge --prefix "$prefix" "$@" >&2
  echo "$*" >"$prefix/.packages"
}

pip_install() { "$1" -m pip install --quiet --no-compile --root-user-action ignore "${@:2}"; }

tools_env() { conda_env tools gxx_impl_linux-64=12 sysroot_linux-64=2.28 ccache cmake ninja patchelf python=3.12 pip; }

python_env() { conda_env "python$1" "python=$1" pip; }

# cross_env: leave a compiler for aarch64 in $cross, and $cross/bin/emulate, which runs what it builds.
cross_env() {
  conda_env aarch64 gxx_impl_linux-aarch64=14 sysroot_linux-aarch64=2.28 qemu-execve-aarch64
  local runtime
  runtime=$(dirname "$("$cross/bin/aarch64-conda-linux-gnu-g++" -print-file-name=libstdc++.so.6)")
  printf '#!/usr/bin/env bash\nexec %q -cpu neoverse-n1 -L %q -E LD_LIBRARY_PATH=%q "$@"\n' \
    "$cross/bin/qemu-execve-aarch64" "$cross/aarch64-conda-linux-gnu/sysroot" "$runtime" >"$cross/bin/emulate"
  chmod +x "$cross/bin/emulate"
}

cross_python_env() { conda_env "python$1-aarch64" --platform linux-aarch64 "python=$1"; }

# cuda_env VERSION: leave nvcc in $toolchains/cudaVERSION/bin. NVIDIA's own wheels hold a whole nvcc only from 13 on.
cuda_env() {
  local prefix=$toolchains/cuda$1
  if [[ $1 == 12.* ]]; then
    conda_env "cuda$1" "cuda-version=$1" cuda-{nvcc-impl,cudart-static,cudart-dev,cccl,cuobjdump}
  elif [[ ! -e $prefix/bin ]]; then
    say "installing CUDA $1 in $prefix"
    pip_install "$tools/python" --upgrade --target "$prefix" "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==$1.*"
    ln -sfn lib "$prefix/nvidia/cu${1%%.*}/lib64" # where nvcc 13.0 looks
    ln -s "nvidia/cu${1%%.*}/bin" "$prefix/bin"
  fi
}

# cross_cuda_env VERSION: give nvcc 12 a target for aarch64, with its own tools and headers and NVIDIA's runtime for Arm.
cross_cuda_env() {
  local target=$toolchains/cuda$1/targets/sbsa-linux
  [[ -e $target/lib ]] && return
  pip_install "$tools/python" --upgrade --target "$target" --platform manylinux2014_aarch64 --only-binary :all: \
    "nvidia-cuda-runtime-cu12==$1.*"
  ln -sf ../x86_64-linux/{bin,include,nvvm} "$target"
  ln -s nvidia/cuda_runtime/lib "$target/lib"
}

# unpack_sdist FOLDER: leave a fresh sdist in FOLDER and its contents in FOLDER/source. Wheels are built
# from there, so a file that the sdist lacks fails the build.
unpack_sdist() {
  tools_env
  pip_install "$tools/python" auditwheel build scikit-build-core
  rm -rf "$1" && mkdir -p "$1/source"
  "$tools/python" -m build --quiet --sdist --no-isolation --skip-dependency-check --outdir "$1" . >&2
  tar -xf "$1"/kvcanary-*.tar.gz --strip-components 1 -C "$1/source"
}

# build_wheel FOLDER PYTHON CUDA [aarch64]: build FOLDER/source into FOLDER/linux, for $CUDAARCHS or else the default list.
build_wheel() (
  source=$(realpath "$1/source") python=$toolchains/python$2/bin/python
  python_env "$2"
  cuda_env "$3"
  # Not pip's isolated build: its headers would move every time, and the cache would miss.
  "$tools/python" -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
    <pyproject.toml | pip_install "$python" -r /dev/stdin

  export PATH=$tools:$PATH CXX=$tools/x86_64-conda-linux-gnu-g++
  settings=(--config-settings cmake.define.KVCANARY_WERROR=ON)
  if [[ ${4:-} == aarch64 ]]; then
    cross_env
    cross_python_env "$2"
    cross_cuda_env "$3"
    # This machine's Python drives the build, so it is told the target's headers, wheel tag and module name.
    settings+=(--config-settings cmake.define.Python_INCLUDE_DIR="$toolchains/python$2-aarch64/include/python$2")
    settings+=(--config-settings "cmake.define.PYTHON_MODULE_EXTENSION=.cpython-${2/./}-aarch64-linux-gnu.so")
    export _PYTHON_HOST_PLATFORM=linux-aarch64
    export CXX=$cross/bin/aarch64-conda-linux-gnu-g++ CMAKE_TOOLCHAIN_FILE=$source/cmake/aarch64.cmake
  fi
  CUDACXX=$(realpath "$toolchains/cuda$3/bin/nvcc")
  export CUDACXX CUDAHOSTCXX=$CXX
  # The built-in specs lack conda's absolute RPATH. glibc 2.28 systems have too old a libstdc++ for C++20,
  # so each binary carries a private one.
  "$CXX" -dumpspecs >"$source/../specs"
  export LDFLAGS="-specs=$source/../specs -static-libstdc++ -Wl,--exclude-libs,ALL"
  unset CXXFLAGS CUDAFLAGS CMAKE_ARGS

  # Every build starts clean, and the cache shares objects between Pythons, CUDA versions and runs. Depend mode
  # hashes whole files: nvcc's preprocessed text shows only one side of each `#ifdef __CUDA_ARCH__`.
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
  export CCACHE_DIR=$toolchains/ccache CCACHE_BASEDIR=$source CCACHE_DEPEND=1 CCACHE_COMPILERCHECK=content

  say "building for Python $2 with CUDA $3"
  "$python" -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir "$1/linux" "${settings[@]}" "$source"
)
