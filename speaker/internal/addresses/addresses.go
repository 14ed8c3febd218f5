// Package addresses puts VIPs on links and takes them off.
package addresses

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/keeplb/keeplb/speaker/internal/links"
)

// Kernel is the node's address table.
type Kernel struct{}

// Found is an address on a link.
type Found struct {
	Link int
	// Expiring says that it looks like ours: a single address with a lifetime.
	Expiring bool
}

// List returns every address of the node.
func (Kernel) List() (map[netip.Addr]Found, error) {
	all, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return nil, fmt.Errorf("listing addresses: %w", err)
	}
	found := make(map[netip.Addr]Found, len(all))
	for _, addr := range all {
		prefix := links.Prefix(addr.IPNet)
		if !found[prefix.Addr()].Expiring {
			found[prefix.Addr()] = Found{Link: addr.LinkIndex, Expiring: prefix.IsSingleIP() && addr.Flags&unix.IFA_F_PERMANENT == 0}
		}
	}
	return found, nil
}

// Add adds or renews a VIP. The kernel removes it after lifetime, so it cannot outlive its owner.
func (Kernel) Add(vip netip.Addr, link int, lifetime time.Duration) error {
	addr := single(vip, link)
	addr.ValidLft = int(lifetime.Seconds())
	if vip.Is4() {
		addr.PreferedLft = addr.ValidLft
	} else {
		// Deprecated from the start, it is never chosen as a source. Duplicate detection would
		// delay a takeover, and fail it while the former holder lingers.
		addr.Flags = unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE
	}
	if err := netlink.AddrReplace(device(link), addr); err != nil {
		return fmt.Errorf("adding %s: %w", vip, err)
	}
	return nil
}

// Remove removes a VIP; one that is already gone is no error.
func (Kernel) Remove(vip netip.Addr, link int) error {
	err := netlink.AddrDel(device(link), single(vip, link))
	if err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) && !errors.Is(err, unix.ENODEV) && !errors.Is(err, unix.ENXIO) {
		return fmt.Errorf("removing %s: %w", vip, err)
	}
	return nil
}

func single(vip netip.Addr, link int) *netlink.Addr {
	return &netlink.Addr{IPNet: links.IPNet(netip.PrefixFrom(vip, vip.BitLen())), LinkIndex: link}
}

func device(index int) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}}
}
