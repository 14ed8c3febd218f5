// Package holding owns the VIPs of this node. It tells each election pod whether to stand, and
// adds, announces, renews and removes the address as the election goes. It never waits for
// iptables or the API server.
package holding

import (
	"net/netip"
	"time"

	"github.com/keeplb/keeplb/internal/election"
	"github.com/keeplb/keeplb/internal/report"
	"github.com/keeplb/keeplb/speaker/internal/addresses"
	"github.com/keeplb/keeplb/speaker/internal/links"
	"github.com/keeplb/keeplb/speaker/internal/liveness"
	"github.com/keeplb/keeplb/speaker/internal/neighbor"
)

// World is what the rest of the speaker knows. It is never modified.
type World struct {
	Posts map[netip.Addr]Post
	// NodeMACs and NodeAddresses tell the cluster's own nodes from foreign hosts.
	NodeMACs      map[string]bool
	NodeAddresses map[netip.Addr]bool
}

// Post is the circumstances of one VIP on this node.
type Post struct {
	// Link has no name if the node has none for the VIP.
	Link   links.Link
	Health liveness.Health
	Venue  election.Venue
	// Unfit says why the node cannot serve the VIP at all, if so.
	Unfit  string
	Paused bool
	// Outranked says that a standby has a pod of a Local Service, and this node has none.
	Outranked bool

	// What the speakers of live nodes say.
	PeerHolds, PeerStandsBy bool
	// PeerActivated says that another node has already found the address free.
	PeerActivated bool
	// PeerHearsOwner covers an owner on this very node, which our own probes cannot reach.
	PeerHearsOwner bool
}

// Standing is a VIP's state on this node.
type Standing struct {
	Role      report.Role
	Since     time.Time
	Problems  []report.Problem
	Activated bool
	Takeovers int
}

// Addresses is the kernel's address table.
type Addresses interface {
	List() (map[netip.Addr]addresses.Found, error)
	Add(vip netip.Addr, link int, lifetime time.Duration) error
	Remove(vip netip.Addr, link int) error
}

// Wire is ARP and NDP.
type Wire interface {
	Announce(link string, vip netip.Addr) error
	Probe(link string, vip netip.Addr) error
}

// Adverts is the VRRP traffic of the node's elections.
type Adverts interface {
	Drain(heard func(neighbor.Advert))
}
