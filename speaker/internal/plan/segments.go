package plan

import (
	"net/netip"
	"slices"

	"github.com/keeplb/keeplb/internal/record"
	"github.com/keeplb/keeplb/speaker/internal/links"
)

// neighbor is another node on one of our links.
type neighbor struct {
	addresses []netip.Prefix // all that it has there
	shared    netip.Addr     // the one that is in a prefix of ours
}

// neighborsOn finds the nodes that have an address in one of the link's prefixes. A Node object
// does not list its addresses on a second VLAN, so they come from its speaker.
func (p *planner) neighborsOn(link links.Link) map[string]neighbor {
	if found, done := p.neighbors[link.Name]; done {
		return found
	}
	found := map[string]neighbor{}
	for node := range p.nodes {
		for _, theirs := range p.Peers[node].Links {
			if shared, ok := sharedAddress(link.Addresses, theirs.Addresses); ok {
				found[node] = neighbor{addresses: theirs.Addresses, shared: shared}
				break
			}
		}
	}
	p.neighbors[link.Name] = found
	return found
}

func sharedAddress(ours, theirs []netip.Prefix) (netip.Addr, bool) {
	for _, own := range ours {
		for _, other := range theirs {
			if own.Addr().IsGlobalUnicast() && own.Contains(other.Addr()) && own.Addr() != other.Addr() {
				return other.Addr(), true
			}
		}
	}
	return netip.Addr{}, false
}

// relayAddress returns a node's address on the VIP's link in the VIP's family, if it has one.
func (p *planner) relayAddress(b *Balancer, node string) netip.Addr {
	n := p.neighborsOn(b.Link)[node]
	if n.shared.IsValid() && n.shared.Is4() == b.VIP.Is4() {
		return n.shared
	}
	for _, own := range n.addresses {
		if own.Addr().Is4() == b.VIP.Is4() && own.Addr().Zone() == "" {
			return own.Addr()
		}
	}
	return netip.Addr{}
}

// Why a member is out.
const (
	outDead      = "its node does not answer"
	outOffVLAN   = "its node is not on the VIP's VLAN"
	outCutOff    = "its node does not answer on the VIP's VLAN"
	outNoSpeaker = "its node's speaker has not been reached"
	outNoRelay   = "this kernel cannot relay"
	outNotReady  = "not ready"
	outCordoned  = "its node is cordoned"
	outExcluded  = "its node is excluded from load balancers"
	outUnchosen  = "its node does not match member-nodes"
	outDraining  = "terminating"
	outJoining   = "its node is joining"
	outBypassed  = "its kube-proxy still sends to a dead node"
)

// unrelayable returns why packets cannot be relayed to another node, or "".
func (p *planner) unrelayable(b *Balancer, network record.Network, node string) string {
	_, reached := p.Peers[node]
	switch {
	case p.Dead[node]:
		return outDead
	case network.VLAN != "" && p.nodes[node].Labels[network.VLANLabel()] != network.VLAN:
		return outOffVLAN
	case !b.Relays:
		return outNoRelay
	case !reached:
		return outNoSpeaker
	case !p.relayAddress(b, node).IsValid():
		return outOffVLAN
	case p.Silent[p.neighborsOn(b.Link)[node].shared]:
		return outCutOff
	}
	return ""
}

func (p *planner) planSegments() {
	if len(p.plan.Balancers) == 0 {
		return
	}
	// The primary segment probes each node's primary address, on-link or not.
	primary := Segment{Nodes: map[string]netip.Addr{}}
	if len(p.self.Addresses) > 0 {
		primary.Link, _ = p.Links.Holding(p.self.Addresses[0])
		primary.addGateway(primary.Link.Gateway(p.self.Addresses[0]))
	}
	for _, node := range p.View.Nodes {
		if node.Name != p.Self && len(node.Addresses) > 0 {
			primary.Nodes[node.Name] = node.Addresses[0]
		}
	}
	p.plan.Segments = []Segment{primary}

	for i, b := range p.plan.Balancers {
		if b.Link.Name == "" {
			continue
		}
		at := slices.IndexFunc(p.plan.Segments, func(s Segment) bool { return s.Link.Name == b.Link.Name })
		if at < 0 {
			segment := Segment{Link: b.Link, Nodes: map[string]netip.Addr{}}
			for node, n := range p.neighborsOn(b.Link) {
				segment.Nodes[node] = n.shared
			}
			at, p.plan.Segments = len(p.plan.Segments), append(p.plan.Segments, segment)
		}
		p.plan.Segments[at].addGateway(p.View.Balancers[i].Record.Network.Gateway)
		p.plan.Segments[at].addGateway(b.Link.Gateway(b.VIP))
	}
}

func (s *Segment) addGateway(gateway netip.Addr) {
	if gateway.IsValid() && !slices.Contains(s.Gateways, gateway) {
		s.Gateways = append(s.Gateways, gateway)
	}
}
