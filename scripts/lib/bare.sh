# Sourced after common.sh by the checks that start from a bare Debian 12.
# shellcheck shell=bash disable=SC2154

# Prints the path of a tar file of Debian's minimal root, which is made once.
bare_root_tar() {
  ((EUID == 0)) || die "this needs root, to mount and to chroot"
  local tar=$cache/bookworm-minbase.tar
  if [[ ! -e $tar ]]; then
    install_packages mmdebstrap
    say "Making $tar"
    mkdir -p "$cache"
    mmdebstrap --quiet --variant=minbase --format=tar bookworm "$tar.part"
    mv "$tar.part" "$tar"
  fi
  echo "$tar"
}
