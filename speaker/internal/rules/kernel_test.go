package rules

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// fakeKernel commits table by table and, like the real one, refuses a jump that leads nowhere.
type fakeKernel struct {
	chains  map[Name][]string // each rule starts with its counters
	scripts []string
	saves   int
	broken  bool
}

const zero = "[0:0] "

func newKernel() *fakeKernel { return &fakeKernel{chains: map[Name][]string{}} }

func (k *fakeKernel) Save(context.Context) (Dump, error) {
	k.saves++
	var b strings.Builder
	for name, rules := range k.chains {
		fmt.Fprintf(&b, "*%s\n:%s - [0:0]\n", name.Table, name.Chain)
		for _, rule := range rules {
			fmt.Fprintln(&b, strings.Replace(rule, "] ", "] -A "+name.Chain+" ", 1))
		}
	}
	return parseDump(strings.NewReader(b.String()))
}

func (k *fakeKernel) Restore(_ context.Context, script string) error {
	if k.scripts = append(k.scripts, script); k.broken {
		return errors.New("the lock is held")
	}
	var table Table
	next := maps.Clone(k.chains)
	for _, line := range strings.Split(strings.TrimSpace(script), "\n") {
		var err error
		switch {
		case line[0] == '*':
			table = Table(line[1:])
		case line[0] == ':':
			next[Name{table, strings.Fields(line[1:])[0]}] = nil
		case line != "COMMIT":
			err = execute(next, table, line)
		default:
			if err = dangling(next); err == nil {
				k.chains = maps.Clone(next)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func execute(chains map[Name][]string, table Table, line string) error {
	counters := zero
	if line[0] == '[' {
		at := strings.Index(line, "] ") + 2
		counters, line = line[:at], line[at:]
	}
	chain, rule, _ := strings.Cut(line[3:], " ")
	name := Name{table, chain}
	rules, exists := chains[name]
	at := slices.IndexFunc(rules, func(r string) bool { return strings.HasSuffix(r, "] "+rule) })
	switch command := line[:2]; {
	case !exists && strings.HasPrefix(chain, prefix), at < 0 && (command == "-D" || command == "-C"):
		return fmt.Errorf("no such chain or rule: %s", line)
	case command == "-A":
		chains[name] = append(slices.Clip(rules), counters+rule)
	case command == "-I":
		number, rule, _ := strings.Cut(rule, " ")
		at, _ = strconv.Atoi(number)
		chains[name] = slices.Insert(slices.Clone(rules), at-1, counters+rule)
	case command == "-D":
		chains[name] = slices.Delete(slices.Clone(rules), at, at+1)
	case command == "-X":
		delete(chains, name)
	}
	return nil
}

func dangling(chains map[Name][]string) error {
	for name, rules := range chains {
		for _, rule := range rules {
			if _, exists := chains[Name{name.Table, jumpOf(rule)}]; !exists && jumpOf(rule) != "" {
				return fmt.Errorf("%s jumps to %s, which does not exist", name, jumpOf(rule))
			}
		}
	}
	return nil
}

// set replaces a chain, as another program would.
func (k *fakeKernel) set(name Name, rules ...string) {
	k.chains[name] = nil
	for _, rule := range rules {
		k.chains[name] = append(k.chains[name], zero+rule)
	}
}

func (k *fakeKernel) rules(name Name) []string {
	var rules []string
	for _, counted := range k.chains[name] {
		_, rule, _ := strings.Cut(counted, "] ")
		rules = append(rules, rule)
	}
	return rules
}

// replace edits the text of every rule.
func (k *fakeKernel) replace(from, to string) {
	for _, rules := range k.chains {
		for i := range rules {
			rules[i] = strings.Replace(rules[i], from, to, 1)
		}
	}
}
