#!/usr/bin/env bash
# keepalived.sh FOLDER ARCH: runs inside the Dockerfile's first stage, and builds Debian's keepalived source into FOLDER
# with VRRP alone. Debian's own build loads Perl, SNMP, GLib and OpenSSL, which doubles an election pod's memory.
set -euo pipefail
root=$1 arch=$2

# An image from a registry lists its sources in the first format, and a bootstrapped one in the second.
find /etc/apt -name '*.sources' -exec sed -i 's/^Types: deb$/& deb-src/' {} +
find /etc/apt -name '*.list' -exec sed -i 's/^deb \(.*\)/&\ndeb-src \1/' {} +
compiler=gcc
if [[ $arch != $(dpkg --print-architecture) ]]; then
  dpkg --add-architecture "$arch"
  compiler=crossbuild-essential-$arch
fi
apt-get update
# configure insists on OpenSSL, although nothing that is built here uses it.
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "$compiler" dpkg-dev make pkgconf {libc6,libssl}-dev:"$arch"

cd "$(mktemp -d)"
apt-get source keepalived
# The GPL asks that the source, and the means to build it, go with the program.
install -D -m 644 -t "$root/usr/share/doc/keepalived/source" keepalived_* "$0"
cd keepalived-*/
version=$(dpkg-parsechangelog --show-field Version)
[[ ${version#*:} == 2.3.* ]] || {
  echo "the base image must provide keepalived 2.3, not $version: other versions elect differently" >&2
  exit 1
}

eval "$(dpkg-architecture --host-arch "$arch" --print-set)"
eval "$(DEB_BUILD_MAINT_OPTIONS=hardening=+all DEB_LDFLAGS_MAINT_APPEND='-Wl,--as-needed -s' dpkg-buildflags --export=sh)"
./configure --quiet --build="$DEB_BUILD_GNU_TYPE" --host="$DEB_HOST_GNU_TYPE" --prefix=/usr --sysconfdir=/etc --with-init=SYSV \
  --disable-{lvs,iptables,nftables,systemd,vmac,routes,vrrp-auth,track-process,linkbeat}
make --silent --jobs="$(nproc)"

install -D keepalived/keepalived "$root/usr/sbin/keepalived"
install -D -m 644 debian/copyright "$root/usr/share/doc/keepalived/copyright"
install -D -m 644 /dev/stdin "$root/var/lib/dpkg/status.d/keepalived" <<EOF
Package: keepalived
Status: install ok installed
Architecture: $arch
Version: $version
Description: Debian's keepalived source, built with VRRP alone
EOF
