#!/usr/bin/env bash
# build.sh FOLDER PACKAGE...: builds static, versioned programs.
source "$(dirname "$0")/lib.sh"

# Without a commit stamp, a commit that changes no code leaves the programs, and so the image, as they were.
CGO_ENABLED=0 go build -trimpath -buildvcs=false -o "$1/" \
  -ldflags "-s -w -X github.com/keeplb/keeplb/internal/version.Version=${VERSION:?is set by the Makefile}" "${@:2}"
