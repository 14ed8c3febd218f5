#!/usr/bin/env bash
# Writes a release to dist/keeplb-$VERSION/: for amd64 and arm64, the image and the CLI; the chart; the manifests;
# and checksums. The chart and the manifests name $IMAGE.
source "$(dirname "$0")/lib.sh"

: "${VERSION:?is set by the Makefile}" "${IMAGE:?is set by the Makefile}"
[[ $VERSION =~ ^[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.-]+)?$ ]] ||
  die "VERSION is $VERSION, but a chart and an image tag need one like 1.2.3 or 1.2.3-rc.1"
PATH=$(hack/tools.sh helm buildah)
native=$(go env GOHOSTARCH)
release=dist/keeplb-$VERSION

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
out=$work/release
mkdir "$out"

# stamp FILE: prints a file of deploy/ with the release's image.
stamp() { sed "s|keeplb\.local/keeplb:[0-9A-Za-z._-]*|$IMAGE|" "$1"; }

# cross_image ARCH ARCHIVE: the Dockerfile, with a first stage that needs no emulator.
cross_image() {
  local context=$work/$1 base=${BASE:-localhost/keeplb-base:trixie} id log
  # image.sh has fetched or made one of these.
  buildah inspect --type image "$base" &>/dev/null || base=debian:trixie-slim
  GOOS=linux GOARCH=$1 hack/build.sh "$context/dist/linux-$1" ./cmd/keeplb ./cmd/keeplb-vrrp
  cp LICENSE hack/{image-root,cross-root,keepalived}.sh "$context"
  {
    echo "FROM --platform=linux/$native $base AS packages"
    echo "COPY image-root.sh cross-root.sh keepalived.sh /"
    echo "RUN bash /cross-root.sh /image $1"
    sed -n '/^FROM scratch/,$p' Dockerfile
  } >"$context/Dockerfile"
  log=$(buildah build --isolation "${BUILDAH_ISOLATION:-chroot}" --no-cache --force-rm --platform "linux/$1" \
    --build-arg TARGETARCH="$1" --iidfile "$work/id" "$context" 2>&1) || die "the $1 image failed:"$'\n'"$log"
  # It has no tag in the store, where $IMAGE is the native image.
  id=$(<"$work/id")
  buildah push --quiet "${id#sha256:}" "docker-archive:$2:$IMAGE"
  buildah rmi "${id#sha256:}" >/dev/null
}

ENGINE=buildah hack/image.sh build
for arch in amd64 arm64; do
  say "Packing $arch"
  image=$out/keeplb-image-$VERSION-$arch.tar
  if [[ $arch == "$native" ]]; then
    cp dist/keeplb.tar "$image"
  else
    cross_image $arch "$image"
  fi
  GOOS=linux GOARCH=$arch hack/build.sh "$work/cli" ./cmd/kubectl-keeplb
  tar --create --gzip --owner=0 --group=0 --file "$out/kubectl-keeplb-$VERSION-linux-$arch.tar.gz" LICENSE -C "$work/cli" kubectl-keeplb
done

hack/manifest.sh --check
for file in namespace.yaml keeplb.yaml cleanup.yaml dashboard.json chart/alerts.yaml; do
  stamp deploy/$file >"$out/${file##*/}"
done
cp -r deploy/chart "$work/chart"
cp LICENSE "$work/chart"
cp LICENSE "$out"
stamp deploy/chart/values.yaml >"$work/chart/values.yaml"
helm package "$work/chart" --version "$VERSION" --app-version "$VERSION" --destination "$out" >/dev/null

(cd "$out" && sha256sum -- * >../SHA256SUMS && mv ../SHA256SUMS .)
rm -rf "$release"
mv "$out" "$release"
say "Wrote $release/"
