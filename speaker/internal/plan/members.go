package plan

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/keeplb/keeplb/internal/record"
	"github.com/keeplb/keeplb/internal/report"
	"github.com/keeplb/keeplb/speaker/internal/cluster"
)

// More NodePorts than this add rules to every listener, and spread the load no better.
const maxNodePorts = 32

// use is one Service on one load balancer.
type use struct {
	*planner
	record.Service
	balancer *Balancer
	network  record.Network
	carriers []string
}

// pod is an endpoint with its port for one listener.
type pod struct {
	cluster.Endpoint
	target netip.AddrPort
}

func (u use) service() Service {
	s := Service{Key: u.Key(), Proxied: u.Forwarding == record.ServiceProxy}
	if s.Proxied {
		for _, l := range u.Listeners {
			s.Listeners = append(s.Listeners, u.proxied(l))
		}
		s.BytesOut = u.bytesOut(1, 1)
		return s
	}
	direct := u.Forwarding == record.Direct
	s.KeepSource = u.Local || direct
	if u.AffinitySeconds > 0 && u.has(Affinity, "ClientIP affinity") {
		s.AffinitySeconds = u.AffinitySeconds
	}
	s.SourceHash = direct && u.Scheduler == record.SourceHash && s.AffinitySeconds == 0 && !u.Missing[Hashing]
	s.Restricted, s.Sources = len(u.SourceRanges) > 0, u.sources()

	own, all := 1, 1
	for _, port := range u.Listeners {
		l, pods := Listener{Listener: port}, u.pods(port)
		l.Inside = targets(u.usable(pods))
		switch {
		case u.balancer.Link.Name == "":
		case s.KeepSource:
			if weights := u.keepSource(&l, pods); direct && weights[u.Self] > 0 {
				own, all = weights[u.Self], weights.total()
			}
		case u.Forwarding == record.NodePort:
			u.viaNodePorts(&l, pods)
		default:
			u.viaPods(&l, pods, u.matching(u.MemberNodes))
		}
		u.explainEmpty(l)
		s.Listeners = append(s.Listeners, l)
	}
	s.BytesOut = u.bytesOut(own, all)
	return s
}

// has reports whether the kernel has a feature, and complains if not.
func (u use) has(feature Feature, purpose string) bool {
	if u.Missing[feature] {
		u.balancer.complain(report.Problem{Reason: report.MissingExtension, Service: u.Key(), Message: fmt.Sprintf(
			"Node %s runs without %s, which needs %s in its kernel. Install that and restart the node's speaker.", u.Self, purpose, feature)})
	}
	return !u.Missing[feature]
}

func (u use) bytesOut(own, all int) int {
	if u.MaxMbitOut == 0 || !u.has(Bandwidth, "the bandwidth cap") {
		return 0
	}
	return u.MaxMbitOut * 125_000 * own / all
}

func (u use) sources() []netip.Prefix {
	vip := u.balancer.VIP
	var sources []netip.Prefix
	for _, source := range u.SourceRanges {
		if source.Addr().Is4() == vip.Is4() && !cluster.Obsolete(source.Masked().Addr()) {
			sources = append(sources, source.Masked())
		}
	}
	// The holder's own processes reach the VIP from the VIP.
	if own, ok := u.self.Address(vip); ok && slices.ContainsFunc(sources, func(s netip.Prefix) bool { return s.Contains(own) }) {
		sources = append(sources, netip.PrefixFrom(vip, vip.BitLen()))
	}
	return sources
}

// pods lists a listener's endpoints in the VIP's family, sorted, each address once.
func (u use) pods(l record.Listener) []pod {
	var pods []pod
	for _, slice := range u.View.Slices[u.Key()] {
		at := slices.IndexFunc(slice.Ports, func(p cluster.Port) bool { return p.Name == l.Name && p.Protocol == l.Protocol })
		for _, endpoint := range slice.Endpoints {
			if at >= 0 && endpoint.Address.Is4() == u.balancer.VIP.Is4() {
				pods = append(pods, pod{endpoint, netip.AddrPortFrom(endpoint.Address, slice.Ports[at].Port)})
			}
		}
	}
	// An endpoint is in two slices while it moves between them; the readier copy stays.
	slices.SortFunc(pods, func(a, b pod) int {
		if order := a.target.Compare(b.target); order != 0 || a.Ready == b.Ready {
			return order
		} else if a.Ready {
			return -1
		}
		return 1
	})
	return slices.CompactFunc(pods, func(a, b pod) bool { return a.target == b.target })
}

// usable returns the ready pods on live nodes or, if there is none, those that are draining.
func (u use) usable(pods []pod) []pod {
	if ready := filter(pods, func(p pod) bool { return p.Ready && !u.Dead[p.Node] }); len(ready) > 0 {
		return ready
	}
	return filter(pods, func(p pod) bool { return p.Draining && !u.Dead[p.Node] })
}

func filter(pods []pod, keep func(pod) bool) []pod {
	var kept []pod
	for _, p := range pods {
		if keep(p) {
			kept = append(kept, p)
		}
	}
	return kept
}

func targets(pods []pod) []netip.AddrPort {
	all := make([]netip.AddrPort, len(pods))
	for i, p := range pods {
		all[i] = p.target
	}
	return all
}

// podMember describes a pod; used says that it takes new traffic.
func (u use) podMember(p pod, used bool) report.Member {
	member := report.Member{Kind: report.PodMember, Address: p.target, Node: p.Node}
	switch {
	case used:
	case u.Dead[p.Node]:
		member.Out = outDead
	case p.Draining:
		member.Out = outDraining
	case !p.Ready:
		member.Out = outNotReady
	default:
		member.Out = outUnchosen
	}
	return member
}

// viaPods sends outside traffic straight to the pods, on the chosen nodes if a selector is set.
func (u use) viaPods(l *Listener, pods []pod, chosen map[string]bool) {
	used := u.usable(filter(pods, func(p pod) bool { return u.MemberNodes == "" || chosen == nil || chosen[p.Node] }))
	if l.Outside = targets(used); slices.Equal(l.Outside, l.Inside) {
		l.Outside, l.OwnShare = nil, true
	}
	for _, p := range pods {
		isUsed := len(used) > 0 && used[0].target == p.target // both lists are sorted
		if isUsed {
			used = used[1:]
		}
		l.Members = append(l.Members, u.podMember(p, isUsed))
	}
}

func (u use) proxied(port record.Listener) Listener {
	l, pods := Listener{Listener: port}, u.pods(port)
	for _, p := range pods {
		l.Members = append(l.Members, u.podMember(p, p.Ready))
	}
	u.explainEmpty(l)
	return l
}

// viaNodePorts shares outside traffic among the member nodes. A connection is translated only
// once, so this node's own share cannot use its NodePort, and goes to the pods.
func (u use) viaNodePorts(l *Listener, pods []pod) {
	chosen := u.matching(u.MemberNodes)
	if u.MemberNodes != "" && len(chosen) == 0 {
		return
	}
	// Affinity cannot survive the masquerade in front of another node's kube-proxy.
	if l.NodePort == 0 || u.AffinitySeconds > 0 || len(l.Inside) == 0 {
		u.viaPods(l, pods, nil)
		return
	}
	// While Kubernetes believes in a dead node, a kube-proxy may still have a pod that we have dropped.
	bypass := u.unnoticedDeath || slices.ContainsFunc(pods, func(p pod) bool { return u.Dead[p.Node] })
	raw, nodes, up := u.balancer.VIP.As16(), u.View.Nodes, 0
	for i := 0; i < len(nodes) && up < maxNodePorts; i++ {
		node := nodes[i]
		if len(nodes) > maxNodePorts {
			node = nodes[(i+int(raw[15])*maxNodePorts)%len(nodes)]
		}
		addr, ok := node.Address(u.balancer.VIP)
		if !ok || !chosen[node.Name] {
			continue
		}
		member := report.Member{Kind: report.NodePortMember, Address: netip.AddrPortFrom(addr, l.NodePort), Node: node.Name, Out: u.nodeOut(node)}
		switch {
		case member.Out != "":
		case bypass:
			member.Out = outBypassed
		case node.Name == u.Self:
			l.OwnShare, up = true, up+1
		default:
			l.Outside, up = append(l.Outside, member.Address), up+1
		}
		l.Members = append(l.Members, member)
	}
	if up == 0 {
		u.viaPods(l, pods, nil)
	}
}

func (u use) nodeOut(node cluster.Node) string {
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

// explainEmpty says why a listener refuses outside traffic.
func (u use) explainEmpty(l Listener) {
	if u.balancer.Link.Name == "" || l.Up() > 0 {
		return
	}
	cause := "the Service has no endpoint for it. Check the Service's selector, its target port and its pods"
	if u.MemberNodes != "" && len(u.matching(u.MemberNodes)) == 0 {
		cause = fmt.Sprintf("no node matches member-nodes %.200q. Label a node, or correct the selector", u.MemberNodes)
	} else if len(l.Members) > 0 {
		m := l.Members[len(l.Members)-1]
		cause = fmt.Sprintf("%s on node %s is out: %s. Run a ready pod on a node that can be used", m.Address, m.Node, m.Out)
	}
	u.balancer.complain(report.Problem{Reason: report.NoMembers, Service: u.Key(), Blocking: true, Message: fmt.Sprintf(
		"Listener %s of %s has no member: %s.", l.Listener, u.balancer.VIP, cause)})
}
