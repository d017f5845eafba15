# Sourced after common.sh by the scripts that use the sanitizers' presets.
# shellcheck shell=bash disable=SC2154

# build_sanitized PRESET [TARGET...]
build_sanitized() {
  install_packages "${build_packages[@]}" "${test_packages[@]}" \
    clang-14 libclang-rt-14-dev lld-14 llvm-14
  use_ccache
  # Debian's ccache does not know that these lists of exempt code change the compiler's output.
  local -x CCACHE_EXTRAFILES=$root/tests/sanitizers/unchecked.txt:$root/tests/sanitizers/uncounted.txt
  say "Building the $1 preset"
  cmake --preset "$1" --log-level=WARNING >/dev/null
  cmake --build "build/$1" --parallel "$(parallel_jobs)" -- "${@:2}" >&2
}

export ASAN_OPTIONS=allocator_may_return_null=1:quarantine_size_mb=16
export LSAN_OPTIONS="print_suppressions=0:suppressions='$root/tests/sanitizers/leak_suppressions.txt'"
export UBSAN_OPTIONS=print_stacktrace=1
export TSAN_OPTIONS="allocator_may_return_null=1:suppressions='$root/tests/sanitizers/thread_suppressions.txt'"
