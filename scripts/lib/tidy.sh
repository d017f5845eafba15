# Sourced after common.sh by scripts/lint. Runs clang-tidy on the translation units of build/.
#
# A unit that passes leaves an empty file in the cache, named by a hash of everything that could
# change the verdict. The unit is skipped while that file exists.
# shellcheck shell=bash disable=SC2154

tidy_passes=$cache/clang-tidy
tidy_database=build/tidy/compile_commands.json
# shellcheck disable=SC2001
root_pattern=$(sed 's/[^[:alnum:]/]/[&]/g' <<<"$root")

# Writes the build's compile commands, without protoc's output and in a form that Clang accepts.
write_tidy_database() {
  mkdir -p "${tidy_database%/*}"
  jq 'map(select(.file | endswith(".pb.cc") | not) |
      .command += " -Wno-unknown-warning-option -Wno-error -fno-caret-diagnostics")' \
    build/compile_commands.json >"$tidy_database"
}

# Prints a line for each unit: its source and then every file that it reads, separated by tabs.
list_unit_inputs() {
  clang-scan-deps-14 --compilation-database="$tidy_database" --format=experimental-full \
    -j "$(parallel_jobs)" |
    jq -r '."translation-units"[] | [."input-file"] + (."file-deps" | unique) | @tsv'
}

# Prints the part of the key that all units share: the tool, its configuration and this script.
tidy_settings() {
  clang-tidy-14 --version
  git ls-files -z --cached --others --exclude-standard '*.clang-tidy' |
    xargs -0 sha256sum "${BASH_SOURCE[0]}"
}

# unit_key SETTINGS SOURCE INPUT...: the key leaves out the checkout's path, so that checkouts share
# passes. It therefore also leaves out a unity file, which only includes other inputs by full path.
unit_key() {
  {
    echo "$1"
    jq -r --arg source "$2" '.[] | select(.file == $source).command' "$tidy_database"
    sha256sum -- "${@:3}"
  } | sed "/^[0-9a-f]*  .*\/Unity\/unity_/d; s|$root_pattern||g" | sha256sum | cut -d ' ' -f 1
}

tidy_changed_units() {
  local settings units inputs pass pending=()
  write_tidy_database
  settings=$(tidy_settings)
  units=$(list_unit_inputs)
  mkdir -p "$tidy_passes"
  find "$tidy_passes" -type f -mtime +30 -delete
  while IFS=$'\t' read -ra inputs; do
    pass=$tidy_passes/$(unit_key "$settings" "${inputs[@]}")
    [[ -e $pass ]] || pending+=("${inputs[0]}" "$pass")
  done <<<"$units"
  say "$((${#pending[@]} / 2)) of $(wc -l <<<"$units") translation units need clang-tidy"
  ((${#pending[@]})) || return 0
  # shellcheck disable=SC2016
  printf '%s\0' "${pending[@]}" | xargs -0 -n 2 -P "$(parallel_jobs)" \
    sh -c 'clang-tidy-14 --quiet -p "$1" --header-filter="$2" "$3" && touch "$4"' tidy \
    "${tidy_database%/*}" "^$root_pattern/(base|client|kernels|proto|server|tests)/"
}
