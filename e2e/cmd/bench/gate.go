package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/keeplb/keeplb/e2e/lab"
	"github.com/keeplb/keeplb/internal/report"
)

// probePeriod is that of the speakers' liveness probe, which allows them a minute of silence.
const probePeriod = 10 * time.Second

// gate measures what the rules of 100 VIPs cost a plain NodePort. In the case scale, 200 election
// pods share two cores with the client. Here none runs, and between turns the nodes' ways into
// keeplb's rules are taken out and put back, with nothing else changing.
func gate(t *trial) {
	t.rulesOfMany()
	t.skipTimeWait()
	to := t.plainNodePort(t.Node(1))
	hook, unhook := t.hookScripts(t.Node(1))
	hooked := true
	set := func(ctx context.Context, wanted bool) error {
		if hooked == wanted {
			return nil
		}
		hooked = wanted
		script := map[bool]string{true: hook, false: unhook}[wanted]
		var group errgroup.Group
		for _, node := range t.Nodes() {
			group.Go(func() error {
				_, err := node.Run(ctx, "sh", "-ec", script)
				return err
			})
		}
		return group.Wait()
	}
	for range t.trials {
		for _, w := range workloads {
			// Speakers would repair the hooks.
			var undos []func()
			for _, node := range t.Nodes() {
				undos = append(undos, t.fault(t.FreezeSpeaker(t.ctx, node)))
			}
			undos = append(undos, t.fault(func(ctx context.Context) error { return set(ctx, true) }, nil))
			with := &contender{to: to, prepare: func() { t.must(set(t.ctx, true)) }}
			without := &contender{to: to, prepare: func() { t.must(set(t.ctx, false)) }}
			t.race(w, with, without)
			t.record("unrelated "+w.name+", over that with no rules", with.rate(w)/without.rate(w), ratio, atLeast(0.95))
			for _, undo := range slices.Backward(undos) {
				undo()
			}
			t.sleep(t.length(probePeriod))
		}
	}
}

// rulesOfMany gives every node the rules of 100 VIPs, and no election pod.
func (t *trial) rulesOfMany() {
	const vips = 100
	t.must(t.DeleteServices(t.ctx, t.app.Namespace, ""))
	nodes := []string{"--selector", "kubernetes.io/os=linux"}
	_, err := t.Kubectl(t.ctx, nil, append([]string{"cordon"}, nodes...)...)
	t.fault(func(ctx context.Context) error {
		_, err := t.Kubectl(ctx, nil, append([]string{"uncordon"}, nodes...)...)
		return err
	}, err)
	for i := range vips {
		t.create(fmt.Sprint("many-", i))
	}
	for _, node := range t.Nodes() {
		t.await("the rules of every VIP", func() error {
			summary, err := t.Summary(t.ctx, node)
			applied := slices.DeleteFunc(summary.LoadBalancers, func(lb report.LoadBalancer) bool { return lb.Record == "" })
			if err == nil && len(applied) != vips {
				err = fmt.Errorf("%s has %d", node.Name, len(applied))
			}
			return err
		})
	}
}

// hookScripts returns what adds and what removes the jumps from the built-in chains, and the routing rules.
func (t *trial) hookScripts(node lab.Node) (hook, unhook string) {
	var add, remove, chains strings.Builder
	table, position := "", map[string]int{}
	for line := range strings.Lines(t.on(node.Host, "iptables-save")) {
		switch words := strings.Fields(line); {
		case strings.HasPrefix(line, "*") || words[0] == "COMMIT":
			table = words[0][1:]
			add.WriteString(line)
			remove.WriteString(line)
		case words[0] == "-A":
			position[table+words[1]]++
			if len(words) != 4 || !strings.HasPrefix(words[3], "KEEPLB-") || strings.HasPrefix(words[1], "KEEPLB-") {
				continue
			}
			fmt.Fprintf(&add, "-I %s %d -j %s\n", words[1], position[table+words[1]], words[3])
			fmt.Fprintf(&remove, "-D %s -j %s\n", words[1], words[3])
			// Without keeplb, a node has no built-in chain in these tables, and even an empty one costs.
			if table == "raw" || table == "mangle" {
				fmt.Fprintf(&chains, "delete chain ip %s %s; ", table, words[1])
			}
		}
	}
	hook = "iptables-restore --noflush <<EOF\n" + add.String() + "EOF\nip -batch - <<EOF\n"
	unhook = "iptables-restore --noflush <<EOF\n" + remove.String() + "EOF\nnft '" + chains.String() + "'\nip -batch - <<EOF\n"
	for rule := range strings.Lines(t.on(node.Host, "sh", "-c", "ip rule show | grep 'proto 107'")) {
		rule = "priority " + strings.Replace(rule, ":", "", 1)
		hook, unhook = hook+"rule add "+rule, unhook+"rule del "+rule
	}
	return hook + "EOF", unhook + "EOF"
}
