package plan

import (
	"net/netip"
	"slices"

	"github.com/keeplb/keeplb/internal/report"
	"github.com/keeplb/keeplb/speaker/internal/cluster"
)

// More NodePorts than this add rules to every listener, and spread the load no better.
const maxNodePorts = 32

// viaNodePorts shares outside traffic among the member nodes. A connection is translated only
// once, so this node's own share cannot use its NodePort, and goes to the pods.
func (u use) viaNodePorts(l *Listener, pods []pod) {
	if u.MemberNodes != "" && len(u.matching(u.MemberNodes)) == 0 {
		return
	}
	// Affinity cannot survive the masquerade in front of another node's kube-proxy.
	if l.NodePort == 0 || u.AffinitySeconds > 0 || len(l.Inside) == 0 {
		u.viaPods(l, pods, nil)
		return
	}
	// While Kubernetes believes in a dead node, a kube-proxy may still have a pod that we have dropped.
	bypass := u.unnoticedDeath || slices.ContainsFunc(pods, func(p pod) bool { return u.Dead[p.Node] })
	key := rosterKey{selector: u.MemberNodes, ipv4: u.balancer.VIP.Is4(), bypass: bypass}
	if len(u.View.Nodes) > maxNodePorts {
		key.first = int(u.balancer.VIP.As16()[15]) * maxNodePorts % len(u.View.Nodes)
	}
	l.Roster, l.Outside = u.roster(key), make([]netip.AddrPort, 0, min(len(u.View.Nodes), maxNodePorts))
	for _, member := range l.Roster {
		switch {
		case member.Out != "":
		case member.Node == u.Self:
			l.OwnShare = true
		default:
			l.Outside = append(l.Outside, netip.AddrPortFrom(member.Address.Addr(), l.NodePort))
		}
	}
	if l.Up() == 0 {
		u.viaPods(l, pods, nil)
	}
}

// rosterKey is all that a listener's member nodes depend on.
type rosterKey struct {
	selector     string
	ipv4, bypass bool
	first        int // the node to start from
}

// roster lists member nodes, with no port. Listeners share it.
func (u use) roster(key rosterKey) []report.Member {
	members, done := u.rosters[key]
	if done {
		return members
	}
	nodes, chosen, up := u.View.Nodes, u.matching(key.selector), 0
	for i := 0; i < len(nodes) && up < maxNodePorts; i++ {
		node := &nodes[(key.first+i)%len(nodes)]
		addr, ok := node.Address(u.balancer.VIP)
		if !ok || !chosen[node.Name] {
			continue
		}
		member := report.Member{Kind: report.NodePortMember, Address: netip.AddrPortFrom(addr, 0), Node: node.Name, Out: u.nodeOut(node)}
		if member.Out == "" && key.bypass {
			member.Out = outBypassed
		} else if member.Out == "" {
			up++
		}
		members = append(members, member)
	}
	u.rosters[key] = slices.Clip(members) // so that a listener which appends gets its own
	return u.rosters[key]
}

func (u use) nodeOut(node *cluster.Node) string {
	switch {
	case u.Dead[node.Name]:
		return outDead
	case !node.Ready:
		return outNotReady
	case node.Cordoned:
		return outCordoned
	case node.Excluded() && !u.IgnoreExclude:
		return outExcluded
	}
	return ""
}
