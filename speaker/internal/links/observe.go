package links

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Observe reads the links that have a global address, or are the subject of a route that could
// cover a VIP. That leaves out the pods' links, whose churn would otherwise look like change.
func Observe(isVIP func(netip.Addr) bool) (Set, error) {
	addrs, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return Set{}, fmt.Errorf("listing addresses: %w", err)
	}
	routes, err := netlink.RouteList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return Set{}, fmt.Errorf("listing routes: %w", err)
	}
	all, err := net.Interfaces()
	if err != nil {
		return Set{}, fmt.Errorf("listing links: %w", err)
	}

	byIndex := map[int]*Link{}
	for _, i := range all {
		if i.Flags&net.FlagLoopback == 0 {
			byIndex[i.Index] = &Link{Name: i.Name, Index: i.Index, MAC: i.HardwareAddr, Running: i.Flags&net.FlagRunning != 0}
		}
	}
	for _, addr := range addrs {
		if link, own := byIndex[addr.LinkIndex], Prefix(addr.IPNet); link != nil && own.IsValid() && !isVIP(own.Addr()) {
			link.Addresses = append(link.Addresses, own)
		}
	}
	var set Set
	slices.SortStableFunc(routes, func(a, b netlink.Route) int { return cmp.Compare(a.Priority, b.Priority) })
	for _, route := range routes {
		set.addRoute(route, byIndex)
	}
	for _, i := range all {
		link := byIndex[i.Index]
		if link != nil && (len(link.OnLink) > 0 || len(link.Gateways) > 0 || slices.ContainsFunc(link.Addresses, isGlobal)) {
			// The kernel takes the larger of the two settings.
			link.StrictReversePath = max(Setting("all", "rp_filter"), Setting(link.Name, "rp_filter")) == 1
			set.Links = append(set.Links, *link)
		}
	}
	return set, nil
}

func isGlobal(own netip.Prefix) bool { return own.Addr().IsGlobalUnicast() }

func (s *Set) addRoute(route netlink.Route, byIndex map[int]*Link) {
	if len(route.MultiPath) > 0 {
		route.LinkIndex, route.Gw = route.MultiPath[0].LinkIndex, route.MultiPath[0].Gw
	}
	link, to, gateway := byIndex[route.LinkIndex], Prefix(route.Dst), Addr(route.Gw)
	switch {
	case link == nil || route.Type != unix.RTN_UNICAST:
	case to.Bits() <= 0:
		if gateway.IsValid() {
			link.Gateways = append(link.Gateways, gateway)
		}
		if route.Family == netlink.FAMILY_V4 {
			s.Default4 = cmp.Or(s.Default4, link.Name)
		} else {
			s.Default6 = cmp.Or(s.Default6, link.Name)
		}
	case !gateway.IsValid() && !to.IsSingleIP() && !to.Addr().IsLinkLocalUnicast():
		link.OnLink = append(link.OnLink, to)
	}
}

// Setting reads one of a link's IPv4 sysctls, or 0.
func Setting(link, name string) int {
	text, _ := os.ReadFile("/proc/sys/net/ipv4/conf/" + link + "/" + name)
	value, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return value
}

// Addr converts from netlink's type.
func Addr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

// Prefix converts from netlink's type.
func Prefix(network *net.IPNet) netip.Prefix {
	if network == nil {
		return netip.Prefix{}
	}
	bits, _ := network.Mask.Size()
	return netip.PrefixFrom(Addr(network.IP), bits)
}

// IPNet converts to netlink's type.
func IPNet(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())}
}
