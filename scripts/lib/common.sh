# Sourced by the scripts beside this folder. Progress goes to stderr, so stdout stays a script's
# result.
# shellcheck shell=bash disable=SC2034

set -euo pipefail
shopt -s inherit_errexit

root=$(cd "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/fanfold

# The toolchain, and what cmake/Dependencies.cmake looks for.
build_packages=(
  ccache cmake g++ ninja-build
  libabsl-dev libasio-dev libcli11-dev libgrpc++-dev libhwy-dev libprotobuf-dev
  libtbb-dev nlohmann-json3-dev prometheus-cpp-dev protobuf-compiler protobuf-compiler-grpc
  libcivetweb-dev libspdlog-dev libssl-dev libzip-dev zlib1g-dev
)
[[ $(uname -m) != x86_64 ]] || build_packages+=(libxbyak-dev)
test_packages=(libbenchmark-dev libgmock-dev libgtest-dev librapidcheck-dev)
# CPack finds the dependencies of a .deb with these.
deb_tools=(dpkg-dev file)

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 1
}

# Prints the comment that opens the running script, and exits with the given status.
usage() {
  sed -n '2,/^$/s/^# \?//p' "$0" >&$(($1 == 0 ? 1 : 2))
  exit "$1"
}

# For a script that takes no arguments, given its own.
no_arguments() {
  case ${1-} in
    '') ;;
    -h | --help) usage 0 ;;
    *) usage 2 ;;
  esac
}

apt_get_as_root() {
  local command=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o Dpkg::Use-Pty=0 "$@")
  ((EUID == 0)) || command=(sudo "${command[@]}")
  "${command[@]}" >&2
}

# Installs those of the named Debian packages that are missing.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    say "There is no apt-get, so install the equivalents of these yourself: $*"
    return
  fi
  local package missing=()
  for package; do
    [[ $(dpkg-query -Wf ' ${db:Status-Status}' "$package" 2>/dev/null) == *' installed'* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "Installing Debian packages: ${missing[*]}"
  if ((EUID != 0)) && ! command -v sudo >/dev/null; then
    die "there is no sudo; as root, run: apt-get update && apt-get install ${missing[*]}"
  fi
  apt_get_as_root update
  apt_get_as_root install --no-install-recommends "${missing[@]}"
}

# provide_programs VENV PACKAGES PATH...: installing these Debian packages would start a service, so
# the programs at the given paths are only unpacked, and linked into the environment. PACKAGES is a
# regular expression.
provide_programs() {
  local venv=$1 packages="?name(\"^($2)$\")" path download=
  for path in "${@:3}"; do
    if [[ ! -x $cache/${path##*/} ]]; then
      if [[ -z $download ]]; then
        say "Unpacking Debian's ${path##*/} into $cache"
        download=$(mktemp -d)
        (cd "$download" && { { apt-get -qq download "$packages" && ls ./*.deb; } &>/dev/null ||
          { apt_get_as_root update && apt-get -qq download "$packages"; }; })
        find "$download" -maxdepth 1 -name '*.deb' -exec dpkg-deb --extract {} "$download" ';'
      fi
      install -D -t "$cache" "$download$path"
    fi
    ln -sf "$cache/${path##*/}" "$venv/bin/"
  done
  [[ -z $download ]] || rm -rf "$download"
}

# From Debian 13, promtool has a package of its own.
provide_prometheus() { provide_programs "$1" 'prometheus|promtool' /usr/bin/{prometheus,promtool}; }
provide_nginx() { provide_programs "$1" nginx /usr/sbin/nginx; }

# How many compilers fit: one for each core, and for each 2 GiB that the machine or container has.
parallel_jobs() {
  if [[ -n ${CMAKE_BUILD_PARALLEL_LEVEL-} ]]; then
    echo "$CMAKE_BUILD_PARALLEL_LEVEL"
    return
  fi
  local bytes limit cores jobs
  bytes=$(($(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo) << 10))
  limit=$(cat /sys/fs/cgroup/memory.max 2>/dev/null || true)
  if [[ $limit =~ ^[0-9]+$ ]] && ((limit < bytes)); then bytes=$limit; fi
  cores=$(nproc)
  jobs=$((bytes >> 31))
  echo $((jobs < 1 ? 1 : jobs < cores ? jobs : cores))
}

# Makes CMake compile through ccache, with one cache for all checkouts. A launcher or a CCACHE_DIR
# that the user has set is left alone.
use_ccache() {
  [[ ! -v CMAKE_CXX_COMPILER_LAUNCHER ]] && command -v ccache >/dev/null || return 0
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=${CCACHE_BASEDIR:-$root}
}

# stage_time NAME SECONDS STATUS: prints one line of the table of times.
stage_time() {
  local outcome=passed
  (($3 == 0)) || outcome=FAILED
  printf '%-20s %3d:%02d  %s\n' "$1" $(($2 / 60)) $(($2 % 60)) $outcome
}

# run_stage NAME COMMAND...: runs the command in a shell of its own, and prints how long it took.
# The line is also added to the file STAGE_TIMES, if that variable is set.
run_stage() {
  local - start=$SECONDS status
  # Under `||`, bash would ignore `set -e` inside the command.
  set +e
  (set -e && "${@:2}")
  status=$?
  say "$(stage_time "${0##*/} $1" $((SECONDS - start)) $status | tee -a "${STAGE_TIMES:-/dev/null}")"
  return $status
}

# choose VERB 'DEFAULT...' [NAME...]: sets `chosen` to the names or else the defaults, each of which
# must have a function VERB_NAME.
choose() {
  local name
  chosen=("${@:3}")
  ((${#chosen[@]})) || read -ra chosen <<<"$2"
  for name in "${chosen[@]}"; do
    [[ $name != -h && $name != --help ]] || usage 0
    declare -F "$1_$name" >/dev/null || usage 2
  done
}

# run_checks 'DEFAULT...' [NAME...]: runs each function check_NAME as a stage.
run_checks() {
  local check status failed=()
  choose check "$@"
  # A failure does not hide the checks after it. Under `||`, bash would ignore `set -e` inside one.
  set +e
  for check in "${chosen[@]}"; do
    say "Checking $check"
    run_stage "$check" "check_$check"
    status=$?
    ((status == 0)) || failed+=("$check")
  done
  ((${#failed[@]} == 0)) || die "failed: ${failed[*]}"
}
