package rules

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/keeplb/keeplb/internal/record"
	"github.com/keeplb/keeplb/speaker/internal/plan"
)

// Family is an address family, as the prefix of iptables' program names.
type Family string

// The families.
const (
	IPv4 Family = "iptables"
	IPv6 Family = "ip6tables"
)

// dialect is the words that differ between the families.
type dialect struct {
	icmp, unreachable, hostMask string
	ttl, setTTL                 string
	bits                        int
}

var dialects = map[Family]dialect{
	IPv4: {"icmp", "icmp-port-unreachable", "255.255.255.255", "-m ttl --ttl", "-j TTL --ttl-set", 32},
	IPv6: {"ipv6-icmp", "icmp6-port-unreachable", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff", "-m hl --hl", "-j HL --hl-set", 128},
}

// The chains that the built-in ones jump to.
const (
	guardChain       = prefix + "GUARD"
	preroutingChain  = prefix + "PREROUTING"
	inputChain       = prefix + "INPUT"
	forwardChain     = prefix + "FORWARD"
	outputChain      = prefix + "OUTPUT"
	servicesChain    = prefix + "SERVICES"
	postroutingChain = prefix + "POSTROUTING"
)

// nat cannot drop or reject, and a firewall ahead of ours may accept in filter. So a connection
// that must fail is sent to a port on which nothing listens: it then cannot reach the host's own
// sshd or a NodePort, whatever filter does.
const (
	refuseChain = prefix + "REFUSE"
	denyChain   = prefix + "DENY"
	refusePort  = 1
	denyPort    = 2
)

const notSYN = "-p tcp -m tcp ! --tcp-flags FIN,SYN,RST,ACK SYN"

type renderer struct {
	dialect
	marks Marks
	set   Ruleset
	// relays is the memory of once.
	relays map[string]string
	// line is room to build a rule in.
	line []byte
}

// chainsPerVIP is typical: five of its own, and its part of the trees.
const chainsPerVIP = 8

// Render returns the chains of one family.
func Render(p plan.Plan, family Family, marks Marks) Ruleset {
	r := &renderer{dialect: dialects[family], marks: marks, relays: map[string]string{}}
	if !slices.ContainsFunc(p.Balancers, func(b plan.Balancer) bool { return b.VIP.BitLen() == r.bits }) {
		return Ruleset{}
	}
	r.set = make(Ruleset, chainsPerVIP*len(p.Balancers))
	var guards, translations, counts, relays []branch
	for i := range p.Balancers {
		b := &p.Balancers[i]
		if b.VIP.BitLen() != r.bits {
			continue
		}
		guards = append(guards, branch{b.VIP, r.guard(b)})
		translations = append(translations, branch{b.VIP, r.translate(b)})
		counts = append(counts, branch{b.VIP, r.count(b)})
		if b.Link.Name != "" {
			relays = append(relays, branch{b.VIP, r.relay(b)})
		}
	}
	r.shared(Raw, guardChain, tree{r, Raw, byDestination}.gate(guards, "")...)
	r.shared(NAT, servicesChain, tree{r, NAT, byDestination}.gate(translations, "")...)
	r.renderMangle(relays, counts)
	r.renderEnds()
	return r.set
}

func (r *renderer) ours() string {
	return fmt.Sprintf("-m connmark ! --mark %s", masked(0, r.marks.Origin()))
}

func (r *renderer) restoreMark() string {
	return fmt.Sprintf("-j CONNMARK --restore-mark --nfmask %#[1]x --ctmask %#[1]x", r.marks.Origin())
}

func masked(value, mask uint32) string { return hex(value) + "/" + hex(mask) }

func hex(n uint32) string { return "0x" + strconv.FormatUint(uint64(n), 16) }

func (r *renderer) renderMangle(relays, counts []branch) {
	origin := r.marks.Origin()
	markReply := r.ours() + " -m conntrack --ctdir REPLY " + r.restoreMark()
	count := r.ours() + " -g " + r.add(Mangle, "COUNT", nil, tree{r, Mangle, byOriginalDestination}.fork(counts, ""))

	unknown := tree{r, Mangle, byDestination}.gate(relays, "-m conntrack --ctstate INVALID,NEW ")
	r.shared(Mangle, preroutingChain, append([]string{markReply}, unknown...)...)
	// The mark has done its work once the packet is routed. Left on, it would also route the
	// outer packet of a pod network's tunnel.
	r.shared(Mangle, forwardChain, fmt.Sprintf("-m mark ! --mark %[1]s -j MARK --set-xmark %[1]s", masked(0, origin)), count)
	// These two serve members in the host's network, and the host as a client.
	r.shared(Mangle, outputChain, r.ours()+" "+r.restoreMark(), count)
	r.shared(Mangle, inputChain, "! -i lo "+count)
}

func (r *renderer) renderEnds() {
	for chain, port := range map[string]int{refuseChain: refusePort, denyChain: denyPort} {
		r.shared(NAT, chain, fmt.Sprintf("-p tcp -j REDIRECT --to-ports %d", port), fmt.Sprintf("-p udp -j REDIRECT --to-ports %d", port))
	}
	bit := r.marks.masquerade()
	r.shared(NAT, postroutingChain, fmt.Sprintf("-m connmark --mark %s -m conntrack --ctstate DNAT -j MASQUERADE --random-fully", masked(bit, bit)))
	r.shared(Filter, inputChain,
		fmt.Sprintf("-m connmark --mark %s -j RETURN", masked(0, r.marks.Origin())),
		toPort(record.TCP, refusePort)+" -j REJECT --reject-with tcp-reset",
		toPort(record.UDP, refusePort)+" -j REJECT --reject-with "+r.unreachable,
		toPort(record.TCP, denyPort)+" -j DROP",
		toPort(record.UDP, denyPort)+" -j DROP")
	r.shared(Filter, forwardChain, r.ours()+" -j ACCEPT")
}

func toPort(protocol record.Protocol, port uint16) string {
	return fmt.Sprintf("-p %[1]s -m %[1]s --dport %[2]d", lower(protocol), port)
}

func lower(protocol record.Protocol) string { return strings.ToLower(string(protocol)) }

func (r *renderer) shared(table Table, chain string, rules ...string) {
	r.set[Name{table, chain}] = &Chain{Rules: rules}
}

// add defines a chain, of b if that is not nil, and returns its name.
func (r *renderer) add(table Table, name string, b *plan.Balancer, rules []string) string {
	chain := &Chain{Rules: rules}
	if b != nil {
		chain.Owner.VIP, chain.Paused = b.VIP, b.Paused
	}
	name = prefix + name
	r.set[Name{table, name}] = chain
	return name
}

// addShared defines a chain that is named by its rules, so that all who need it share it.
func (r *renderer) addShared(table Table, kind string, rules ...string) string {
	return r.add(table, kind+"-"+digest(rules...), nil, rules)
}

// guard acts in raw, before any nat chain could open a NodePort or a host port on the VIP.
func (r *renderer) guard(b *plan.Balancer) string {
	var rules []string
	if b.Link.Name != "" {
		// Strict rp_filter asks for the way back to the client, which this mark selects.
		rules = append(rules, fmt.Sprintf("-i %s -j MARK --set-xmark %s", b.Link.Name, masked(r.marks.Route(b.Route), r.marks.Origin())))
	}
	for _, s := range b.Services {
		for _, l := range s.Listeners {
			rules = append(rules, toPort(l.Protocol, l.Port)+" -j RETURN")
		}
	}
	rules = append(rules,
		"-p "+r.icmp+" -j RETURN",
		"-p udp -m udp --dport 33434:33534 -j RETURN", // traceroute, which nat then refuses
		"-i lo -j RETURN",                             // the holder's own traffic has been through nat already
		"-j DROP")
	return r.add(Raw, "VIP-"+digest(b.VIP.String()), b, rules)
}
