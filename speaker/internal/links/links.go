// Package links reads the node's network interfaces and chooses the one for a VIP.
package links

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/keeplb/keeplb/internal/election"
	"github.com/keeplb/keeplb/internal/record"
	"github.com/keeplb/keeplb/speaker/internal/cluster"
)

// Link is a network interface.
type Link struct {
	Name  string
	Index int
	MAC   net.HardwareAddr
	// Running is up, with a carrier.
	Running bool
	// Addresses are the node's own, so no VIP is among them.
	Addresses []netip.Prefix
	// OnLink lists the destinations that the main table reaches here without a gateway.
	OnLink []netip.Prefix
	// Gateways are the next hops of its default routes, the best first.
	Gateways []netip.Addr
	// StrictReversePath is rp_filter=1.
	StrictReversePath bool
}

// Set is the node's links.
type Set struct {
	Links []Link
	// Default4 and Default6 name the links of the best default routes.
	Default4, Default6 string
}

// Named finds a link.
func (s Set) Named(name string) (Link, bool) {
	return s.find(func(l Link) bool { return l.Name == name })
}

// Holding finds the link that has addr.
func (s Set) Holding(addr netip.Addr) (Link, bool) {
	return s.find(func(l Link) bool {
		return slices.ContainsFunc(l.Addresses, func(own netip.Prefix) bool { return own.Addr() == addr })
	})
}

// Default names the link of the default route in the family of like.
func (s Set) Default(like netip.Addr) string {
	if like.Is4() {
		return s.Default4
	}
	return s.Default6
}

func (s Set) find(match func(Link) bool) (Link, bool) {
	if i := slices.IndexFunc(s.Links, match); i >= 0 {
		return s.Links[i], true
	}
	return Link{}, false
}

// Gateway returns the link's own gateway in the family of like, if it has one.
func (l Link) Gateway(like netip.Addr) netip.Addr {
	for _, gateway := range l.Gateways {
		if gateway.Is4() == like.Is4() {
			return gateway
		}
	}
	return netip.Addr{}
}

// Source returns the address that adverts come from: the IPv4 one if there is any, even for an
// IPv6 VIP, as MLD snooping can stall an IPv6 election; otherwise the link-local one.
func Source(addresses []netip.Prefix) netip.Addr {
	var local netip.Addr
	for _, own := range addresses {
		if own.Addr().Is4() {
			return own.Addr()
		}
		if own.Addr().IsLinkLocalUnicast() {
			local = own.Addr()
		}
	}
	return local
}

// Choose returns the link for a VIP on node, or an error that names the fix.
func (s Set) Choose(vip netip.Addr, network record.Network, node cluster.Node) (Link, error) {
	link, err := s.choose(vip, network, node)
	switch source := Source(link.Addresses); {
	case err != nil:
		return Link{}, err
	case !election.PlainInterface(link.Name) || len(link.MAC) != 6:
		return Link{}, fmt.Errorf("%q is not an Ethernet interface with a plain name; name another as the subnet's interface", link.Name)
	case !source.IsValid() || (vip.Is4() && !source.Is4()):
		return Link{}, fmt.Errorf("%s has no address for VRRP to send from; give the node an address on it", link.Name)
	}
	return link, nil
}

func (s Set) choose(vip netip.Addr, network record.Network, node cluster.Node) (Link, error) {
	if label := network.VLANLabel(); network.VLAN != "" && node.Labels[label] != network.VLAN {
		return Link{}, fmt.Errorf("it is not on VLAN %s; if it is, label it %s=%s", network.VLAN, label, network.VLAN)
	}
	annotation := cluster.InterfaceAnnotation + network.VLAN
	if name := node.Interfaces[network.VLAN]; name != "" {
		if link, ok := s.Named(name); ok {
			return link, nil
		}
		return Link{}, fmt.Errorf("it has no interface %.32q; correct its annotation %s", name, annotation)
	}
	fix := "set the subnet's interface or nodeSelector"
	if network.VLAN != "" {
		fix = fmt.Sprintf("annotate it with %s=NAME", annotation)
	}
	if network.Interface != "" {
		if link, ok := s.Named(network.Interface); ok {
			return link, nil
		}
		return Link{}, fmt.Errorf("it has no interface %.32q, which subnet %s names; %s", network.Interface, network.Subnet, fix)
	}
	if link, ok := s.onLink(vip); ok {
		return link, nil
	}
	if network.Private && len(node.Addresses) > 0 {
		if link, ok := s.Holding(node.Addresses[0]); ok {
			return link, nil
		}
	}
	if link, ok := s.Named(s.Default(vip)); ok {
		return link, nil
	}
	return Link{}, fmt.Errorf("it has neither a route to the address nor a default route; %s", fix)
}

func (s Set) onLink(vip netip.Addr) (Link, bool) {
	best, bits := Link{}, 0
	for _, link := range s.Links {
		for _, prefix := range link.OnLink {
			if prefix.Contains(vip) && prefix.Bits() > bits {
				best, bits = link, prefix.Bits()
			}
		}
	}
	return best, bits > 0
}
