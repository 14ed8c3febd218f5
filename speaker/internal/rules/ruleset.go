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
	text := make([]byte, 0, 1024)
	for _, part := range parts {
		text = append(append(text, part...), 0)
	}
	sum := sha256.Sum256(text)
	return base32.StdEncoding.EncodeToString(sum[:10])[:12]
}
