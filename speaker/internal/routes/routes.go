// Package routes keeps the policy routes that send replies out by the VLAN of their request.
package routes

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/keeplb/keeplb/internal/report"
	"github.com/keeplb/keeplb/speaker/internal/links"
	"github.com/keeplb/keeplb/speaker/internal/plan"
	"github.com/keeplb/keeplb/speaker/internal/rules"
)

const (
	// protocol tags our routes and rules, so that leftovers are found by listing.
	protocol   = 107
	firstTable = 27500

	// A request is marked like its reply, for the sake of rp_filter, so it first gets the main
	// table's routes to the members: all but the default one.
	requestPriority = 27500
	replyPriority   = 27501
	// A holder calls its own VIP from the VIP, and rp_filter checks the pod's reply against the
	// way back from there. On a pod network's link it sees no mark, and needs the pod's route.
	podPriority = 27502
	// Unmarked lookups from a VIP, above all the rp_filter check of an ARP request for it.
	sourcePriority = 27503

	// A route this short is a site's, such as 10.0.0.0/8, and may cover the VIP's router.
	siteBits = 16
)

// entry is one route or one rule.
type entry struct {
	route *netlink.Route
	rule  *netlink.Rule
}

// Set is routes and rules, each under a description that is also its identity.
type Set map[string]entry

// Render returns the routes and rules of a plan.
func Render(routes []plan.Route, marks rules.Marks) Set {
	set := Set{}
	for _, r := range routes {
		family, everything := netlink.FAMILY_V4, netip.PrefixFrom(netip.IPv4Unspecified(), 0)
		if r.IPv6 {
			family, everything = netlink.FAMILY_V6, netip.PrefixFrom(netip.IPv6Unspecified(), 0)
		}
		table, mask := firstTable+r.Number, marks.Origin()
		route := netlink.Route{Family: family, Table: table, Protocol: protocol, LinkIndex: r.Link.Index}
		for _, prefix := range r.OnLink {
			onLink := route
			onLink.Dst, onLink.Scope = links.IPNet(prefix), netlink.SCOPE_LINK
			set.addRoute(onLink)
		}
		if r.Gateway.IsValid() {
			// The gateway of a portable subnet is in none of the node's own prefixes.
			route.Dst, route.Gw, route.Flags = links.IPNet(everything), r.Gateway.AsSlice(), int(netlink.FLAG_ONLINK)
			set.addRoute(route)
		}

		rule := *netlink.NewRule()
		rule.Family, rule.Protocol, rule.Table, rule.Mask = family, protocol, table, &mask
		for _, source := range r.Sources {
			own := rule
			own.Priority, own.IifName, own.Src = sourcePriority, "lo", links.IPNet(source)
			set.addRule(own)
			if !r.IPv6 {
				own.Priority, own.Table, own.SuppressPrefixlen = podPriority, unix.RT_TABLE_MAIN, siteBits
				set.addRule(own)
			}
		}
		rule.Priority, rule.Mark = replyPriority, marks.Route(r.Number)
		set.addRule(rule)
		rule.Priority, rule.IifName, rule.Table, rule.SuppressPrefixlen = requestPriority, r.Link.Name, unix.RT_TABLE_MAIN, 0
		set.addRule(rule)
	}
	return set
}

var familyNames = map[int]string{netlink.FAMILY_V4: "IPv4", netlink.FAMILY_V6: "IPv6"}

func (s Set) addRoute(r netlink.Route) {
	name := fmt.Sprintf("%s link %d table %d", links.Prefix(r.Dst), r.LinkIndex, r.Table)
	if r.Gw != nil {
		name += " via " + r.Gw.String()
	}
	s[name] = entry{route: &r}
}

func (s Set) addRule(r netlink.Rule) {
	name := fmt.Sprintf("%s rule %d", familyNames[r.Family], r.Priority)
	if r.Src != nil {
		name += " from " + links.Prefix(r.Src).String()
	}
	if r.Mask != nil {
		name += fmt.Sprintf(" fwmark %#x/%#x", r.Mark, *r.Mask)
	}
	if r.IifName != "" {
		name += " iif " + r.IifName
	}
	s[fmt.Sprintf("%s lookup %d", name, r.Table)] = entry{rule: &r}
}

// Observe returns our routes and rules in the kernel.
func Observe() (Set, error) {
	set := Set{}
	for family := range familyNames {
		routes, err := netlink.RouteListFiltered(family, &netlink.Route{Protocol: protocol}, netlink.RT_FILTER_PROTOCOL|netlink.RT_FILTER_TABLE)
		if err != nil {
			return nil, fmt.Errorf("listing routes: %w", err)
		}
		for _, route := range routes {
			if route.Family == family && route.Table >= firstTable && route.Table < firstTable+256 {
				route.Flags &= int(netlink.FLAG_ONLINK) // the kernel refuses its own state flags
				set.addRoute(route)
			}
		}
		found, err := netlink.RuleList(family)
		if err != nil && !errors.Is(err, unix.EAFNOSUPPORT) {
			return nil, fmt.Errorf("listing routing rules: %w", err)
		}
		for _, rule := range found {
			if rule.Protocol == protocol && rule.Priority >= requestPriority && rule.Priority <= sourcePriority {
				rule.Family = family
				set.addRule(rule)
			}
		}
	}
	return set, nil
}

// Differences lists what Apply would do, additions first.
func Differences(want, have Set) []report.Difference {
	var found []report.Difference
	for _, name := range slices.Sorted(maps.Keys(want)) {
		if _, exists := have[name]; !exists {
			found = append(found, report.Difference{Action: report.Create, Object: report.RouteObject, Name: name, Wanted: fmt.Appendf(nil, `{"route":%q}`, name)})
		}
	}
	for _, name := range slices.Sorted(maps.Keys(have)) {
		if _, wanted := want[name]; !wanted {
			found = append(found, report.Difference{Action: report.Delete, Object: report.RouteObject, Name: name})
		}
	}
	return found
}

// Apply makes the kernel hold want, and returns what it changed.
func Apply(want Set) ([]report.Difference, error) {
	have, err := Observe()
	if err != nil {
		return nil, err
	}
	var done []report.Difference
	var failures []error
	for _, d := range Differences(want, have) {
		if d.Action == report.Create {
			err = want[d.Name].create()
		} else {
			err = have[d.Name].remove()
		}
		switch {
		case err == nil:
			done = append(done, d)
		case errors.Is(err, unix.ENETDOWN), errors.Is(err, unix.ENODEV), errors.Is(err, unix.ESRCH), errors.Is(err, unix.ENOENT):
			// A link that is down has no routes, and a replaced route needs no removal.
		default:
			failures = append(failures, fmt.Errorf("%s route %s: %w", d.Action, d.Name, err))
		}
	}
	return done, errors.Join(failures...)
}

func (e entry) create() error {
	if e.route != nil {
		return netlink.RouteReplace(e.route)
	}
	return netlink.RuleAdd(e.rule)
}

func (e entry) remove() error {
	if e.route != nil {
		return netlink.RouteDel(e.route)
	}
	return netlink.RuleDel(e.rule)
}
