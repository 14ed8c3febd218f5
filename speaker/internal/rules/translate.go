package rules

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/keeplb/keeplb/speaker/internal/plan"
)

// translate returns the nat chain of a VIP, which sees the first packet of each connection.
func (r *renderer) translate(b *plan.Balancer) string {
	origin := r.marks.Origin()
	rules := []string{"-j CONNMARK --set-xmark " + masked(r.marks.inside(), origin)}
	if b.Link.Name != "" {
		rules = append(rules, fmt.Sprintf("-i %s -j CONNMARK --set-xmark %s", b.Link.Name, masked(r.marks.Route(b.Route), origin)))
	}
	// The holder calls the VIP from the VIP. The mark keeps that off the return route.
	rules = append(rules, r.restoreMark())
	var listeners []string
	for _, s := range b.Services {
		sources := r.sources(b, s)
		for _, l := range s.Listeners {
			match := toPort(l.Protocol, l.Port) + " " + counter(b, s, l, Connections)
			if s.Proxied {
				rules = append(rules, match+" -j RETURN")
			} else {
				listeners = append(listeners, match+" -g "+r.listener(b, s, l, sources))
			}
		}
	}
	// A connection that began on a node now dead gets a reset, so that its client reconnects.
	rules = append(rules, notSYN+" -g "+refuseChain)
	rules = append(append(rules, listeners...), "-g "+refuseChain)
	return r.add(NAT, "VIP-"+digest(b.VIP.String()), b, rules)
}

// sources returns the chain that returns only for an allowed client, or "" if all are allowed.
func (r *renderer) sources(b *plan.Balancer, s plan.Service) string {
	if !s.Restricted {
		return ""
	}
	var rules []string
	for _, source := range s.Sources {
		if source.Bits() == 0 {
			return ""
		}
		rules = append(rules, "-s "+source.String()+" -j RETURN")
	}
	name := r.add(NAT, "SRC-"+digest(b.VIP.String(), s.Key), b, append(rules, "-g "+denyChain))
	r.set[Name{NAT, name}].Owner.Service = s.Key
	return name
}

func listenerChain(vip netip.Addr, listener string) Name {
	return Name{NAT, prefix + "LSN-" + digest(vip.String(), listener)}
}

func (r *renderer) listener(b *plan.Balancer, s plan.Service, l plan.Listener, sources string) string {
	var outside []string
	rules := make([]string, 0, len(l.Outside)+len(l.Inside)+4)
	if sources != "" {
		rules = append(rules, "-j "+sources)
	}
	if in := "-i " + b.Link.Name + " "; b.Link.Name != "" {
		switch {
		case s.SourceHash && len(l.Outside) > 1:
			outside = r.pickBySource(in, b, l)
		case l.OwnShare:
			outside = r.pickInTurn(in, b, s, l, l.Outside, 1)
		case len(l.Outside) > 0:
			outside = r.pickInTurn(in, b, s, l, l.Outside, 0)
		default:
			outside = []string{in + "-g " + refuseChain}
		}
	}
	// Without masquerade, a member on another node would answer the client past this one, and
	// a pod that reaches itself would see its own address.
	masquerade := "-j CONNMARK --set-xmark " + masked(r.marks.masquerade(), r.marks.masquerade())
	if s.KeepSource {
		rules = append(append(rules, outside...), masquerade)
	} else {
		rules = append(append(rules, masquerade), outside...)
	}
	rules = append(rules, r.pickInTurn("", b, s, l, l.Inside, 0)...)
	if len(l.Inside) == 0 {
		rules = append(rules, "-g "+refuseChain)
	}
	name := listenerChain(b.VIP, l.String())
	r.set[name] = &Chain{Owner: Owner{b.VIP, s.Key, l.String()}, Paused: b.Paused, Rules: rules}
	return name.Chain
}

// pickInTurn gives each target an equal share, and lets spare shares fall through.
func (r *renderer) pickInTurn(in string, b *plan.Balancer, s plan.Service, l plan.Listener, targets []netip.AddrPort, spare int) []string {
	match := in + "-p " + lower(l.Protocol) + " "
	recent := func(action string, target netip.AddrPort) string {
		if s.AffinitySeconds == 0 {
			return ""
		}
		// The list is the pod's, not the port's, so a client meets one pod on every listener.
		list := prefix + digest(b.VIP.String(), s.Key, target.Addr().String())
		return fmt.Sprintf("-m recent %s --name %s --mask %s --rsource ", action, list, r.hostMask)
	}
	rules := make([]string, 0, len(targets))
	if s.AffinitySeconds > 0 {
		for _, target := range targets {
			rules = append(rules, match+recent(fmt.Sprintf("--update --seconds %d --reap", s.AffinitySeconds), target)+dnat(target))
		}
	}
	// Most of all rules are these, so they share one string.
	r.line = r.line[:0]
	for i, target := range targets {
		r.line = append(r.line, match...)
		if left := len(targets) + spare - i; left > 1 {
			r.line = append(r.line, "-m statistic --mode nth --every "...)
			r.line = append(strconv.AppendInt(r.line, int64(left), 10), " --packet 0 "...)
		}
		r.line = append(append(r.line, recent("--set", target)...), dnatTo...)
		r.line = append(target.AppendTo(r.line), '\n')
	}
	for rule := range strings.Lines(string(r.line)) {
		rules = append(rules, rule[:len(rule)-1])
	}
	return rules
}

// pickBySource keeps a client on one of this node's pods, with no state.
func (r *renderer) pickBySource(in string, b *plan.Balancer, l plan.Listener) []string {
	rules := []string{fmt.Sprintf("%s-j HMARK --hmark-src-prefix %d --hmark-rnd %#x --hmark-mod %d", in, r.bits, podSeed, len(l.Outside))}
	for i, target := range l.Outside {
		pod := r.addShared(NAT, "POD", r.resetMark(b), "-p "+lower(l.Protocol)+" "+dnat(target))
		rules = append(rules, fmt.Sprintf("%s-m mark --mark %#x -g %s", in, i, pod))
	}
	return rules
}

const dnatTo = "-j DNAT --to-destination "

func dnat(target netip.AddrPort) string { return dnatTo + target.String() }
