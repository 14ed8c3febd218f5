package rules

import (
	"bufio"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
)

// Dump is what iptables-save says about our chains, and about those that decide whether a packet
// reaches them.
type Dump struct {
	ours   map[Name][]string
	others map[Name][]string
	// Counts has the reading of every counting rule.
	Counts []Count
}

func parseDump(saved io.Reader) (Dump, error) {
	d := Dump{ours: map[Name][]string{}, others: map[Name][]string{}}
	var table Table
	lines := bufio.NewScanner(saved)
	lines.Buffer(nil, 1<<20)
	for lines.Scan() {
		switch line := lines.Text(); {
		case strings.HasPrefix(line, "*"):
			table = Table(line[1:])
		case strings.HasPrefix(line, ":"+prefix):
			chain, _, _ := strings.Cut(line[1:], " ")
			d.ours[Name{table, chain}] = []string{}
		case strings.HasPrefix(line, "["):
			counters, rest, _ := strings.Cut(line, " -A ")
			chain, rule, _ := strings.Cut(rest, " ")
			d.addRule(Name{table, chain}, rule, counters)
		}
	}
	return d, lines.Err()
}

func (d *Dump) addRule(name Name, rule, counters string) {
	if !strings.HasPrefix(name.Chain, prefix) {
		if name == calicoMangle || slices.ContainsFunc(hooks, func(h hook) bool { return h.from == name }) {
			d.others[name] = append(d.others[name], rule)
		}
		return
	}
	d.ours[name] = append(d.ours[name], rule)
	if count, ok := parseCounter(rule); ok {
		if _, err := fmt.Sscanf(counters, "[%d:%d]", &count.Packets, &count.Bytes); err == nil {
			d.Counts = append(d.Counts, count)
		}
	}
}

// iptables rounds a byte rate when it prints it. The exact rate is part of the limit's name.
var printedRate = regexp.MustCompile(`--hashlimit-above \S+`)

func sameRules(a, b []string) bool {
	return slices.EqualFunc(a, b, func(a, b string) bool {
		return a == b || (strings.Contains(a, "hashlimit") && printedRate.ReplaceAllString(a, "") == printedRate.ReplaceAllString(b, ""))
	})
}
