package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/keeplb/keeplb/e2e/lab"
	"github.com/keeplb/keeplb/internal/report"
)

// gate measures what the rules of 100 VIPs cost other traffic. In the case scale, 200 election
// pods share two cores with the client. So here a node's rules are copied to the router, where
// they can be put in and taken out between runs with nothing else changing.
func gate(t *trial) {
	load, unload := t.rulesOfMany()
	script := func(text string) { t.on(t.Router, "sh", "-ec", text) }
	// A node tracks connections whether or not it has keeplb.
	const track = "iptables-nft %s FORWARD -m conntrack --ctstate INVALID"
	script(fmt.Sprintf(track, "-A"))
	t.cleanup(func(ctx context.Context) error {
		_, err := t.Router.Run(ctx, "sh", "-c", unload+"; "+fmt.Sprintf(track, "-D"))
		return err
	})
	to := t.serveOnNeighbor()
	for range t.trials {
		for _, w := range workloads {
			with := &contender{to: to, prepare: func() { script(unload + "\n" + load) }}
			without := &contender{to: to, prepare: func() { script(unload) }}
			t.race(w, with, without)
			t.record("unrelated "+w.name+", over that with no rules", with.rate(w)/without.rate(w), ratio, atLeast(0.95))
		}
	}
}

// rulesOfMany returns scripts that install and remove what a speaker does for 100 VIPs.
func (t *trial) rulesOfMany() (load, unload string) {
	const vips = 100
	t.must(t.DeleteServices(t.ctx, t.app.Namespace, ""))
	// Every speaker has every rule, so the election pods need not start.
	nodes := []string{"--selector", "kubernetes.io/os=linux"}
	_, err := t.Kubectl(t.ctx, nil, append([]string{"cordon"}, nodes...)...)
	uncordon := t.fault(func(ctx context.Context) error {
		_, err := t.Kubectl(ctx, nil, append([]string{"uncordon"}, nodes...)...)
		return err
	}, err)
	for i := range vips {
		t.create(fmt.Sprint("many-", i))
	}
	node := t.Node(1)
	t.await("the rules of every VIP", func() error {
		summary, err := t.Summary(t.ctx, node)
		applied := slices.DeleteFunc(summary.LoadBalancers, func(lb report.LoadBalancer) bool { return lb.Record == "" })
		if err == nil && len(applied) != vips {
			err = fmt.Errorf("%s has %d", node.Name, len(applied))
		}
		return err
	})
	load = t.copyRules(node)
	t.must(t.DeleteServices(t.ctx, t.app.Namespace, ""))
	uncordon()
	// Restoring a table with no chain also removes its hooks.
	return load, `iptables-nft-save -t filter | grep -v KEEPLB | iptables-nft-restore
		for table in raw mangle nat; do printf '*%s\nCOMMIT\n' $table | iptables-nft-restore; done
		while ip rule del protocol 107 2>/dev/null; do :; done`
}

func (t *trial) copyRules(node lab.Node) (script string) {
	saved := t.on(node.Host, "sh", "-c", `iptables-save | grep -E '^\*|^COMMIT|KEEPLB'`)
	file, err := os.CreateTemp("", "keeplb-rules-")
	t.must(err)
	t.cleanup(func(context.Context) error { return os.Remove(file.Name()) })
	_, err = file.WriteString(saved)
	t.must(errors.Join(err, file.Close()))
	script = "iptables-nft-restore --noflush " + file.Name()
	for rule := range strings.Lines(t.on(node.Host, "sh", "-c", "ip rule show | grep 'proto 107'")) {
		script += "\nip rule add priority " + strings.Replace(strings.TrimSpace(rule), ":", "", 1)
	}
	return script
}
