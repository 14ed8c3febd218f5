package rules

import (
	"fmt"
	"slices"
	"strings"
)

// hook is a jump from a built-in chain to one of ours: the only rules that we add to others' chains.
type hook struct {
	from Name
	to   string
}

var (
	acceptHook = hook{Name{Filter, "FORWARD"}, forwardChain}
	replyHook  = hook{Name{Mangle, "PREROUTING"}, preroutingChain}

	hooks = []hook{
		{Name{Filter, "INPUT"}, inputChain},
		acceptHook,
		replyHook,
		{Name{Mangle, "INPUT"}, inputChain},
		{Name{Mangle, "FORWARD"}, forwardChain},
		{Name{Mangle, "OUTPUT"}, outputChain},
		{Name{NAT, "PREROUTING"}, servicesChain},
		{Name{NAT, "OUTPUT"}, servicesChain},
		{Name{NAT, "POSTROUTING"}, postroutingChain},
		{Name{Raw, "PREROUTING"}, guardChain},
	}

	calicoMangle = Name{Mangle, "cali-PREROUTING"}
)

func (h hook) jump() string { return "-j " + h.to }

// isPolicy matches the jumps of network plugins, which insist on their place and may drop.
func isPolicy(rule string) bool {
	return strings.Contains(rule, "-j cali-") || strings.Contains(rule, "-j CILIUM_") ||
		strings.Contains(rule, "-j KUBE-ROUTER-") || strings.Contains(rule, "-j WEAVE-NPC")
}

// position returns where the jump belongs among the others' rules.
func (h hook) position(others []string) int {
	if h != acceptHook {
		if at := slices.IndexFunc(others, func(rule string) bool { return !isPolicy(rule) }); at >= 0 {
			return at
		}
		return len(others)
	}
	// We accept only what nothing else has dropped, so we go last, but before a catch-all.
	for at, rule := range others {
		if rule == "-j DROP" || strings.HasPrefix(rule, "-j REJECT") {
			return at
		}
	}
	return len(others)
}

// misplaced reports whether the jump, at index at, must move. Nobody else's rule is a reason,
// but for kube-proxy's NodePorts ahead of a listener, and a network policy behind our accept.
func (h hook) misplaced(others []string, at int) bool {
	if h == acceptHook {
		return slices.ContainsFunc(others[at:max(at, h.position(others))], isPolicy)
	}
	return h.to == servicesChain && slices.ContainsFunc(others[:at], func(rule string) bool { return strings.HasSuffix(rule, "-j KUBE-SERVICES") })
}

// commands returns what makes the built-in chain jump to ours exactly once, or never.
func (h hook) commands(d Dump, wanted bool) []string {
	rules := d.others[h.from]
	others := slices.DeleteFunc(slices.Clone(rules), func(rule string) bool { return rule == h.jump() })
	jumps := len(rules) - len(others)
	if wanted && jumps == 1 && !h.misplaced(others, slices.Index(rules, h.jump())) {
		return nil
	}
	commands := slices.Repeat([]string{"-D " + h.from.Chain + " " + h.jump()}, jumps)
	if at := h.position(others); wanted && at == len(others) {
		commands = append(commands, "-A "+h.from.Chain+" "+h.jump())
	} else if wanted {
		commands = append(commands, fmt.Sprintf("-I %s %d %s", h.from.Chain, at+1, h.jump()))
	}
	return commands
}

// RepliesShadowed reports whether Calico accepts established packets before they reach the rule
// that marks replies for return routing.
func (d Dump) RepliesShadowed() bool {
	rules := d.others[replyHook.from]
	calico := slices.IndexFunc(rules, func(rule string) bool { return strings.HasSuffix(rule, "-j "+calicoMangle.Chain) })
	if ours := slices.Index(rules, replyHook.jump()); calico < 0 || (ours >= 0 && ours < calico) {
		return false
	}
	return slices.ContainsFunc(d.others[calicoMangle], func(rule string) bool {
		return strings.Contains(rule, "ESTABLISHED") && strings.HasSuffix(rule, "-j ACCEPT")
	})
}
