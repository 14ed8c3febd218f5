package plan

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/keeplb/keeplb/internal/record"
	"github.com/keeplb/keeplb/internal/report"
)

// planRoutes gives each link and gateway a Route, and each Balancer that route's number.
func (p *planner) planRoutes() {
	keys := make([]string, len(p.plan.Balancers))
	taken := map[[2]int]bool{} // family and number
	for i, b := range p.plan.Balancers {
		if b.Link.Name != "" {
			keys[i] = strconv.Itoa(b.VIP.BitLen()) + " " + b.Link.Name + " " + p.View.Balancers[i].Record.Network.Gateway.String()
		}
		// Known routes go first: their numbers are in the marks of open connections.
		if number, known := p.was.Routes[keys[i]]; known && number < p.MaxRoutes {
			p.next.Routes[keys[i]], taken[[2]int{b.VIP.BitLen(), number}] = number, true
		}
	}
	routes := map[[2]int]*Route{}
	for i, key := range keys {
		if key == "" {
			continue
		}
		b := &p.plan.Balancers[i]
		number, known := p.next.Routes[key]
		for !known && number < p.MaxRoutes && taken[[2]int{b.VIP.BitLen(), number}] {
			number++
		}
		if number == p.MaxRoutes {
			continue
		}
		id := [2]int{b.VIP.BitLen(), number}
		p.next.Routes[key], taken[id], b.Route = number, true, number
		network := p.View.Balancers[i].Record.Network
		gateway := p.gateway(b, network)
		if routes[id] == nil {
			routes[id] = &Route{Number: number, Link: b.Link, IPv6: b.VIP.Is6(), Gateway: gateway}
			routes[id].addOnLink(b.Link.OnLink...)
		}
		routes[id].addOnLink(network.CIDR)
	}
	for _, route := range routes {
		p.plan.Routes = append(p.plan.Routes, *route)
	}
	slices.SortFunc(p.plan.Routes, func(a, b Route) int {
		return cmp.Or(a.Number-b.Number, cmp.Compare(fmt.Sprint(a.IPv6), fmt.Sprint(b.IPv6)))
	})
	for i, key := range keys {
		if _, numbered := p.next.Routes[key]; key != "" && !numbered {
			p.shareRoute(&p.plan.Balancers[i])
		}
	}
	p.coverSources()
}

// gateway prefers the subnet's, unless nothing answers there: the first host of a cidr is a guess.
func (p *planner) gateway(b *Balancer, network record.Network) netip.Addr {
	own := b.Link.Gateway(b.VIP)
	if !network.Gateway.IsValid() {
		return own
	}
	if !p.Absent[network.Gateway] {
		return network.Gateway
	}
	b.complain(report.Problem{Reason: report.GatewaySilent, Message: fmt.Sprintf(
		"Gateway %s of subnet %s does not answer on %s of node %s, so replies follow the node's own routes. Correct the subnet's gateway or cidr, or its interface.",
		network.Gateway, network.Subnet, b.Link.Name, p.Self)})
	return own
}

// shareRoute serves a VIP for which no number is left by another gateway of the same link, which
// is as a rule the same router.
func (p *planner) shareRoute(b *Balancer) {
	for _, route := range p.plan.Routes {
		if route.Link.Name == b.Link.Name && route.IPv6 == b.VIP.Is6() {
			b.Route = route.Number
			return
		}
	}
	b.complain(report.Problem{Reason: report.NoInterface, Blocking: true, Message: fmt.Sprintf(
		"Node %s cannot hold %s: its mark mask tells only %d gateways apart; widen the speaker's --mark-mask.", p.Self, b.VIP, p.MaxRoutes)})
	b.Link.Name, b.Venue.Interface = "", ""
}

func (r *Route) addOnLink(prefixes ...netip.Prefix) {
	for _, prefix := range prefixes {
		if prefix = prefix.Masked(); prefix.Bits() > 0 && prefix.Addr().Is6() == r.IPv6 && !slices.Contains(r.OnLink, prefix) {
			r.OnLink = append(r.OnLink, prefix)
		}
	}
}

// claim is an address that the node may send from; route is -1 for its own.
type claim struct {
	addr  netip.Addr
	route int
}

// coverSources finds a few prefixes for each route's VIPs. Every route lookup on the node walks
// the list of rules, so a rule per VIP would slow traffic that is not ours.
func (p *planner) coverSources() {
	var claims []claim
	for _, link := range p.Links.Links {
		for _, own := range link.Addresses {
			claims = append(claims, claim{own.Addr(), -1})
		}
	}
	for _, own := range p.self.Addresses { // one may be on lo, which is not among the links
		claims = append(claims, claim{own, -1})
	}
	// An unbound socket looks its route up with no source, and must match no prefix.
	for _, addr := range []string{"0.0.0.0", "127.0.0.1", "::"} {
		claims = append(claims, claim{netip.MustParseAddr(addr), -1})
	}
	for _, b := range p.plan.Balancers {
		at := slices.IndexFunc(p.plan.Routes, func(r Route) bool { return r.Number == b.Route && r.IPv6 == b.VIP.Is6() })
		if b.Link.Name != "" && at >= 0 {
			claims = append(claims, claim{b.VIP, at})
		}
	}
	slices.SortFunc(claims, func(a, b claim) int { return a.addr.Compare(b.addr) })
	first6 := slices.IndexFunc(claims, func(c claim) bool { return c.addr.Is6() })
	p.cover(claims[:first6])
	p.cover(claims[first6:])
}

func (p *planner) cover(sorted []claim) {
	common := CommonPrefix(sorted[0].addr, sorted[len(sorted)-1].addr)
	route := sorted[0].route
	if !slices.ContainsFunc(sorted, func(c claim) bool { return c.route != route }) {
		if route >= 0 {
			p.plan.Routes[route].Sources = append(p.plan.Routes[route].Sources, common)
		}
		return
	}
	if common.IsSingleIP() {
		return
	}
	lower := netip.PrefixFrom(common.Addr(), common.Bits()+1)
	split := slices.IndexFunc(sorted, func(c claim) bool { return !lower.Contains(c.addr) })
	p.cover(sorted[:split])
	p.cover(sorted[split:])
}

// CommonPrefix returns the longest prefix that holds two addresses of one family.
func CommonPrefix(a, b netip.Addr) netip.Prefix {
	bits := a.BitLen()
	for !netip.PrefixFrom(a, bits).Contains(b) {
		bits--
	}
	return netip.PrefixFrom(a, bits).Masked()
}
