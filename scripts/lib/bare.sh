# Sourced after common.sh by the checks that start from a bare Debian.
# shellcheck shell=bash disable=SC2154

# bare_root_tar SUITE: prints the path of a tar file of Debian's minimal root, which is made once.
bare_root_tar() {
  ((EUID == 0)) || die "this needs root, to mount and to chroot"
  local tar=$cache/$1-minbase.tar
  if [[ ! -e $tar ]]; then
    install_packages mmdebstrap
    say "Making $tar"
    mkdir -p "$cache"
    mmdebstrap --quiet --variant=minbase --format=tar "$1" "$tar.part"
    mv "$tar.part" "$tar"
  fi
  echo "$tar"
}

# unpack_bare_root DIR SUITE: with this machine's names and certificate authorities, to reach its
# mirrors.
unpack_bare_root() {
  local tar
  tar=$(bare_root_tar "$2")
  mkdir "$1"
  tar -xf "$tar" -C "$1"
  cp /etc/hosts /etc/resolv.conf "$1/etc"
  cp -r /usr/local/share/ca-certificates "$1/usr/local/share"
}

# in_root DIR SCRIPT: unlike chroot, pivot_root leaves the tests able to make user namespaces.
in_root() {
  # shellcheck disable=SC2016
  unshare --mount --pid --fork --kill-child env -i HOME=/root PATH=/usr/sbin:/usr/bin \
    PIP_CERT=/etc/ssl/certs/ca-certificates.crt bash -ec '
      mount --bind "$1" "$1"
      cd "$1"
      mount -t proc proc proc
      mount --rbind /dev dev
      mount --rbind /sys sys
      pivot_root . mnt
      umount --lazy mnt
      exec bash -ec "$2"' - "$@"
}

buildah=(env BUILDAH_ISOLATION=chroot buildah --root "$cache/images")

# Builds the Dockerfile's stage STAGE as fanfold-STAGE. Only Docker's format has health checks.
build_image() {
  install_packages buildah
  local tar empty
  tar=$(bare_root_tar bookworm)
  if ! "${buildah[@]}" inspect --type image bookworm-minbase &>/dev/null; then
    empty=$("${buildah[@]}" from scratch)
    "${buildah[@]}" add --quiet "$empty" "$tar" /
    "${buildah[@]}" commit --quiet --rm "$empty" bookworm-minbase
  fi
  "${buildah[@]}" bud --pull-never --layers --format docker --build-arg BASE_IMAGE=bookworm-minbase \
    --target "$1" --tag "fanfold-$1" "$root"
}

# Prints the name of a new container of this image, which remove_work removes.
new_container() {
  "${buildah[@]}" from --pull-never "$1" | tee -a "$work/containers"
}

# Gives a check the folder $work. When it ends, so do its containers and what it left running.
make_work() {
  work=$(mktemp -d)
  trap remove_work EXIT
}

remove_work() {
  jobs -pr | xargs -r kill
  wait
  [[ ! -e $work/containers ]] || xargs "${buildah[@]}" rm <"$work/containers" >/dev/null
  rm -rf --one-file-system "$work"
}
