// Package plan decides, with no side effect, how this node forwards for every load balancer.
package plan

import (
	"net/netip"
	"time"

	"github.com/keeplb/keeplb/internal/election"
	"github.com/keeplb/keeplb/internal/record"
	"github.com/keeplb/keeplb/internal/report"
	"github.com/keeplb/keeplb/speaker/internal/cluster"
	"github.com/keeplb/keeplb/speaker/internal/links"
)

// Inputs is everything that a Plan depends on.
type Inputs struct {
	Self  string
	Now   time.Time
	View  cluster.View
	Links links.Set
	// Peers has the last summary of each other speaker, even of one that is away now.
	Peers map[string]report.Summary
	// Dead has the nodes that no longer answer on their primary address.
	Dead map[string]bool
	// Silent has the addresses of nodes that no longer answer there.
	Silent map[netip.Addr]bool
	// Absent has the gateways that have never answered.
	Absent map[netip.Addr]bool
	// Missing has the features that the kernel lacks.
	Missing       map[Feature]bool
	IgnoreExclude bool
	// MaxRoutes is how many return routes the mark mask can tell apart.
	MaxRoutes int
}

// Feature is something that needs an optional netfilter extension; its value names the modules.
type Feature string

// The features.
const (
	Relaying  Feature = "xt_TEE, xt_HL, xt_hl and xt_limit"
	Hashing   Feature = "xt_HMARK"
	Affinity  Feature = "xt_recent"
	Bandwidth Feature = "xt_hashlimit"
)

// Memory is what one Plan hands to the next. Open connections depend on it, so it is part of
// the snapshot.
type Memory struct {
	// Routes numbers the return routes; connections carry the number in their mark.
	Routes    map[string]int     `json:"routes,omitempty"`
	Histories map[string]History `json:"histories,omitempty"`
	tables    map[string]*table
}

// Plan is what the node's kernel should hold.
type Plan struct {
	Balancers []Balancer
	Routes    []Route
	// Segments lists the links in use, the node's primary one first.
	Segments []Segment
	// Unsettled says that the same inputs will soon give another plan.
	Unsettled bool
}

// Balancer is one load balancer on this node.
type Balancer struct {
	VIP    netip.Addr
	Digest string
	Paused bool
	// Self is the address of this node's NodePorts, in the VIP's family.
	Self netip.Addr
	// Link is where outside traffic arrives. It has no name on a node that lacks the VIP's VLAN.
	Link links.Link
	// Route is the Number of the return route, if there is a Link.
	Route int
	Venue election.Venue
	// Carriers may know a connection that this node does not.
	Carriers []netip.Addr
	// Relays says that the kernel can relay at all.
	Relays bool
	// Receives says that a holder may relay new connections to this node.
	Receives bool
	// Preferred has the nodes that would not need to relay; nil means every node.
	Preferred map[string]bool
	Services  []Service
	Problems  []report.Problem
}

// Service is one Service's part of a Balancer.
type Service struct {
	Key string
	// Proxied leaves the translation to the cluster's service proxy.
	Proxied bool
	// KeepSource is set if pods see the address of an outside client.
	KeepSource      bool
	AffinitySeconds int32
	// SourceHash picks among the local pods by the client's address.
	SourceHash bool
	// Restricted limits the clients to Sources, which may be empty.
	Restricted bool
	Sources    []netip.Prefix
	// BytesOut caps what this node sends to outside clients each second; 0 is no cap.
	BytesOut  int
	Listeners []Listener
}

// Listener says where one port's new connections go.
type Listener struct {
	record.Listener
	// Outside takes outside traffic in equal shares. With OwnShare, one more share goes to
	// Inside; without, a listener with no Outside refuses outside traffic.
	Outside  []netip.AddrPort
	OwnShare bool
	// Inside takes the traffic of pods and hosts.
	Inside []netip.AddrPort
	// Buckets, if any, choose the node for an outside flow before it is translated. There is
	// one, or BucketCount.
	Buckets []Bucket
	// HashPorts spreads one client's connections over the Buckets.
	HashPorts bool
	// Roster is the Members without the NodePort's number, so that listeners can share it.
	Roster []report.Member
}

// Bucket is a share of a listener's flows. Nodes are given by their address on the link.
type Bucket struct {
	// Owner takes new flows; it is unset for this node.
	Owner netip.Addr
	// Formers get a second chance at a packet of a connection that the owner does not know.
	Formers []netip.Addr
}

// Route sends replies out by the link that the request came from.
type Route struct {
	Number int
	Link   links.Link
	IPv6   bool
	// Gateway is unset if none is known; the main table then routes what is not OnLink.
	Gateway netip.Addr
	OnLink  []netip.Prefix
	// Sources covers the route's VIPs, and none of the node's own addresses.
	Sources []netip.Prefix
}

// Segment is a link in use, with what should answer there.
type Segment struct {
	Link     links.Link
	Gateways []netip.Addr
	Nodes    map[string]netip.Addr
}

// Members lists what takes the listener's traffic, and what would if it were up.
func (l Listener) Members() []report.Member {
	members := append([]report.Member{}, l.Roster...)
	for i, m := range members {
		if m.Kind == report.NodePortMember {
			members[i].Address = netip.AddrPortFrom(m.Address.Addr(), l.NodePort)
		}
	}
	return members
}

// Lost returns the nodes that flows were relayed to, and that no longer answer; nil if none.
func (l Listener) Lost() (nodes map[string]bool) {
	for _, m := range l.Roster {
		if m.Kind == report.RelayMember && (m.Out == outDead || m.Out == outCutOff) {
			if nodes == nil {
				nodes = map[string]bool{}
			}
			nodes[m.Node] = true
		}
	}
	return nodes
}

// Up counts the members that take new traffic.
func (l Listener) Up() int {
	up := 0
	for _, m := range l.Roster {
		if m.Out == "" {
			up++
		}
	}
	return up
}
