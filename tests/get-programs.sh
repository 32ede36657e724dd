#!/bin/sh
# Installs each named program that isn't on PATH, or says in one line how to.

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

has() {
    command -v "$1" >/dev/null 2>&1
}

from_system() {
    if has apt-get; then
        [ -n "$updated" ] || as_root apt-get update -qq
        updated=yes
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$1"
    elif has dnf; then
        as_root dnf install -y -q "${1%-server}"
    elif has brew; then
        brew install "${1%-server}"
    fi
}

# Debian 12 and Ubuntu 22.04 have no Valkey.
from_conda_forge() {
    for conda in micromamba mamba conda; do
        if has $conda; then
            $conda create -y -q -p "$PWD/.tools/$1" -c conda-forge "$1" &&
                mkdir -p .tools/bin && ln -sf "$PWD/.tools/$1/bin/$1" .tools/bin/
            return
        fi
    done
}

PATH="$PATH:$PWD/.tools/bin"
updated=
for program in "$@"; do
    has "$program" && continue
    case $program in
        ps) package=procps ;;
        systemd-analyze) package=systemd ;;
        *) package=$program ;;
    esac
    echo "Installing $package..."
    from_system "$package" >/dev/null 2>&1
    has "$program" || from_conda_forge "$package" >/dev/null 2>&1
    if ! has "$program"; then
        echo "The tests need $program on PATH: install the package $package with apt, dnf, brew or conda-forge." >&2
        exit 1
    fi
done
