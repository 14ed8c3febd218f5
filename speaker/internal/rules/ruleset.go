// Package rules renders a plan as iptables chains, and keeps the kernel's chains equal to them.
//
// Every rule is written as iptables-save prints it, so drift shows as a difference in text.
package rules

import (
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"math/bits"
	"net/netip"
	"slices"

	"github.com/keeplb/keeplb/speaker/internal/plan"
)

const prefix = "KEEPLB-"

// Table is an iptables table.
type Table string

// The tables, in the order in which they are committed: the guard opens a port last.
const (
	Filter Table = "filter"
	Mangle Table = "mangle"
	NAT    Table = "nat"
	Raw    Table = "raw"
)

var tables = []Table{Filter, Mangle, NAT, Raw}

// Name identifies a chain.
type Name struct {
	Table Table
	Chain string
}

func (n Name) String() string { return string(n.Table) + "/" + n.Chain }

// Owner says whose a chain is. Shared chains have none, and only a listener's has every part.
type Owner struct {
	VIP      netip.Addr
	Service  string
	Listener string
}

// Chain is a list of rules, each without its "-A chain".
type Chain struct {
	Owner Owner
	// Paused exempts the chain from the repair of drift.
	Paused bool
	Rules  []string
}

// Ruleset is every chain of one family. An empty one leaves no trace in the kernel.
type Ruleset map[Name]*Chain

// Marks divides the mark mask. Its lowest bit says "masquerade"; the other bits say where a
// connection came from: 1 for inside the cluster, and from 2 on the number of a return route.
type Marks uint32

// NewMarks checks a mask.
func NewMarks(mask uint32) (Marks, error) {
	if run := mask >> bits.TrailingZeros32(mask); run < 0b1111 || run&(run+1) != 0 {
		return 0, fmt.Errorf("mark mask %#x is not a run of at least four adjacent bits, such as 0x7f", mask)
	}
	if mask&0xc000 != 0 {
		return 0, fmt.Errorf("mark mask %#x overlaps kube-proxy's bits 0xc000; choose another, such as 0x7f", mask)
	}
	return Marks(mask), nil
}

func (m Marks) masquerade() uint32 { return uint32(m & -m) }
func (m Marks) inside() uint32     { return m.masquerade() << 1 }

// Origin is the part of the mask that says where a connection came from.
func (m Marks) Origin() uint32 { return uint32(m) &^ m.masquerade() }

// Route returns the mark of a return route.
func (m Marks) Route(number int) uint32 { return uint32(number+2) * m.inside() }

// Routes returns how many return routes fit.
func (m Marks) Routes() int { return min(int(m.Origin()/m.inside())-1, 254) }

// Outside reports whether a connection with this mark arrived on a VIP's link.
func (m Marks) Outside(mark uint32) bool { return mark&m.Origin() > m.inside() }

// digest names a thing by what it is, in 12 characters.
func digest(parts ...string) string {
	hash := sha256.New()
	for _, part := range parts {
		hash.Write([]byte(part))
		hash.Write([]byte{0})
	}
	return base32.StdEncoding.EncodeToString(hash.Sum(nil)[:10])[:12]
}

// Each hook sees all of the node's traffic, so no chain tests more addresses than this.
const fanOut = 4

// branch is the chain of one VIP.
type branch struct {
	vip   netip.Addr
	chain string
}

// dispatch returns rules that go to each branch by address, through a tree of prefixes. Traffic
// for no VIP fails one test at the top, however many VIPs there are.
func (r *renderer) dispatch(table Table, match func(netip.Prefix) string, sorted []branch) []string {
	if len(sorted) == 0 {
		return nil
	}
	cover := func(group []branch) netip.Prefix { return plan.CommonPrefix(group[0].vip, group[len(group)-1].vip) }
	var descend func(group []branch) []string
	descend = func(group []branch) []string {
		common := cover(group)
		if len(group) == 1 {
			return []string{match(common) + "-g " + group[0].chain}
		}
		groups := [][]branch{group}
		for len(groups) < min(fanOut, len(group)) {
			// The widest group goes first, as it is the likeliest to cover other hosts.
			widest := 0
			for i, g := range groups {
				if cover(g).Bits() < cover(groups[widest]).Bits() {
					widest = i
				}
			}
			g := groups[widest]
			lower := netip.PrefixFrom(cover(g).Addr(), cover(g).Bits()+1)
			split := slices.IndexFunc(g, func(b branch) bool { return !lower.Contains(b.vip) })
			groups = slices.Replace(groups, widest, widest+1, g[:split], g[split:])
		}
		var rules []string
		for _, g := range groups {
			rules = append(rules, descend(g)...)
		}
		if common.Bits() == 0 {
			return rules // there is nothing to test first
		}
		return []string{match(common) + "-g " + r.add(table, "NET-"+digest(match(common)), nil, rules)}
	}
	return descend(sorted)
}

func byDestination(p netip.Prefix) string { return "-d " + p.String() + " " }

func byOriginalDestination(p netip.Prefix) string {
	if p.IsSingleIP() {
		return "-m conntrack --ctorigdst " + p.Addr().String() + " "
	}
	return "-m conntrack --ctorigdst " + p.String() + " "
}
