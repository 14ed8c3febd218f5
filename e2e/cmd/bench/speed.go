package main

import (
	"context"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/keeplb/keeplb/e2e/lab"
	"github.com/keeplb/keeplb/e2e/rig"
)

func newService(t *trial) {
	// If the router remembers the address from an earlier Service, a node may answer before any election.
	t.on(t.Router, "ip", "neighbor", "flush", "to", "198.18.32.0/20")
	name, at := fmt.Sprintf("new-%s-%d", t.webName(), t.number), time.Now()
	t.create(name, servedBy(t.lb, t.lb.address.Next()))
	vip := t.address(name)
	t.timed("address in the status after", time.Since(at), low)
	answered, err := firstAnswer(t.ctx, t.Client, port80(vip), "")
	t.must(err)
	t.timed("first answer after", answered.Sub(at), atMost(3))
}

// firstAnswer calls every 20 ms without waiting for earlier calls, and returns the time of the
// first answer. If a pod is named, only its answer counts.
func firstAnswer(ctx context.Context, from lab.Host, to netip.AddrPort, pod string) (at time.Time, err error) {
	ctx, cancel := context.WithTimeout(ctx, rig.Patience)
	defer cancel()
	var calls sync.WaitGroup
	var first sync.Once
	for ctx.Err() == nil {
		calls.Go(func() {
			if answer, err := rig.Call(ctx, from, "tcp", to); err == nil && (pod == "" || answer.Pod == pod) {
				first.Do(func() { at = time.Now() })
				cancel()
			}
		})
		_ = rig.Sleep(ctx, 20*time.Millisecond)
	}
	if calls.Wait(); at.IsZero() {
		return at, fmt.Errorf("waiting for %s to answer %s: %w", to, from, ctx.Err())
	}
	return at, nil
}

// workload is a way to run wrk.
type workload struct {
	name, path string
	flags      []string
	unit       unit
	// perRequest turns requests into the unit.
	perRequest float64
}

const downloadSize = 1_000_000

var (
	downloads   = workload{"throughput", fmt.Sprint("/bytes?n=", downloadSize), []string{"-c", "12"}, gigabits, downloadSize * 8 / 1e9}
	connections = workload{"connections", "/", []string{"-c", "24", "-H", "Connection: close"}, perSecond, 1}
	workloads   = []workload{downloads, connections}
)

var (
	wrkTotals = regexp.MustCompile(`(?s)(\d+) requests in.*Requests/sec:\s*([\d.]+)`)
	wrkErrors = regexp.MustCompile(`(Socket errors|Non-2xx).*`)
	wrkPath   = sync.OnceValues(func() (string, error) { return lab.Tool(context.Background(), "wrk") })
)

// wrk runs a workload from the outside client, and returns its rate and its number of requests.
func (t *trial) wrk(w workload, to netip.AddrPort) (rate, requests float64) {
	program, err := wrkPath()
	t.must(err)
	duration := "2s"
	if t.short {
		duration = "1s"
	}
	out := t.on(t.Client, slices.Concat([]string{program, "-t", "1", "-d", duration}, w.flags, []string{"http://" + to.String() + w.path})...)
	if totals := wrkTotals.FindStringSubmatch(out); totals != nil {
		requests, _ = strconv.ParseFloat(totals[1], 64)
		rate, _ = strconv.ParseFloat(totals[2], 64)
	}
	if requests == 0 {
		t.must(fmt.Errorf("wrk got no answer from %s: %s", to, out))
	}
	if trouble := wrkErrors.FindString(out); trouble != "" {
		t.note("wrk to %s, in %.0f requests: %s", to, requests, trouble)
	}
	return rate * w.perRequest, requests
}

// skipTimeWait stops the application's pods from keeping closed sockets, until the trial ends.
// wrk would leave one on most ports of a masquerading node's address, and for a minute a new
// connection that met one would need a second SYN, in whatever case came next.
func (t *trial) skipTimeWait() {
	const limit = "/proc/sys/net/ipv4/tcp_max_tw_buckets"
	for _, pod := range t.pods() {
		host, err := t.PodHost(pod.Namespace, pod.Name)
		t.must(err)
		set := func(ctx context.Context, value string) error {
			_, err := host.Run(ctx, "sh", "-c", "echo "+strings.TrimSpace(value)+" >"+limit)
			return err
		}
		was := t.on(host, "cat", limit)
		t.fault(func(ctx context.Context) error { return set(ctx, was) }, set(t.ctx, "0"))
	}
}

// forgetClosed empties conntrack of closed connections, which would slow whatever is measured next.
func (t *trial) forgetClosed() {
	for _, node := range t.Nodes() {
		// It also fails when there is nothing to delete.
		_ = node.Command(t.ctx, "conntrack", "-D", "-p", "tcp", "--state", "TIME_WAIT").Run()
	}
}

// inTurn measures a and b. Their order alternates with the round, so that neither always runs on
// the warmer machine.
func (t *trial) inTurn(round int, w workload, a, b netip.AddrPort) (rateA, rateB float64) {
	if round%2 == 1 {
		rateB, rateA = t.inTurn(0, w, b, a)
		return rateA, rateB
	}
	rateA, _ = t.wrk(w, a)
	t.forgetClosed()
	rateB, _ = t.wrk(w, b)
	t.forgetClosed()
	return rateA, rateB
}

// plainNodePort returns a NodePort of the application that no load balancer has a part in.
func (t *trial) plainNodePort(node lab.Node) netip.AddrPort {
	t.ensure("plain", nodePort)
	to := netip.AddrPortFrom(node.IP(lab.Public), uint16(t.service("plain").Spec.Ports[0].NodePort))
	t.reaches(to, len(t.Nodes()))
	return to
}

func speed(t *trial) {
	t.skipTimeWait()
	if t.lb != keeplb {
		t.againstNodePort("", t.web(), high)
		return
	}
	t.create("pod", forwarding("pod"))
	web, pod := t.web(), t.serving("pod")
	t.pair(pod)
	t.againstNodePort("nodeport mode: ", web, atLeast(0.9))
	t.againstNodePort("pod mode: ", pod, atLeast(1))
}

func (t *trial) againstNodePort(prefix string, vip netip.Addr, goal target) {
	plain := t.plainNodePort(t.routedTo(vip))
	for _, w := range workloads {
		ours, theirs := t.inTurn(t.number, w, port80(vip), plain)
		t.record(prefix+w.name, ours, w.unit, high)
		t.record(prefix+w.name+", over a plain NodePort's", ours/theirs, ratio, goal)
	}
}

// directReturn cannot give the holder's own CPU time: packets are forwarded in softirqs, which the
// kernel accounts to no network namespace. It gives the work that causes that time, and the sum.
func directReturn(t *trial) {
	holder := t.Node(1)
	app := rig.App{Namespace: t.app.Namespace, Name: "behind"}
	t.cleanup(func(ctx context.Context) error { return t.Scale(ctx, app, map[string]int32{"n2": 0, "n3": 0}) })
	t.must(t.Scale(t.ctx, app, map[string]int32{"n2": 1, "n3": 1}))
	t.create("nodeport", selecting(app), from("only-n1"))
	t.create("direct", selecting(app), from("only-n1"), forwarding("direct"), local)
	modes := []string{"nodeport", "direct"}
	vips := map[string]netip.Addr{}
	for _, mode := range modes {
		vips[mode] = t.address(mode)
		t.reaches(port80(vips[mode]), 2)
		t.ready(mode)
	}
	if t.number%2 == 1 {
		slices.Reverse(modes)
	}
	rates := map[string]float64{}
	for _, mode := range modes {
		sent, busy := t.sentBy(holder), t.machineBusy()
		rate, requests := t.wrk(downloads, port80(vips[mode]))
		busy = t.machineBusy() - busy
		now, gigabytes := t.sentBy(holder), requests*downloadSize/1e9
		rates[mode] = rate
		t.record(mode+": throughput", rate, gigabits, high)
		t.record(mode+": bytes that the holder sends, per GB", (now.bytes-sent.bytes)/1e6/gigabytes, megabytes, low)
		t.record(mode+": packets that the holder sends, per GB", (now.packets-sent.packets)/gigabytes, count, low)
		t.record(mode+": CPU time of the whole machine, per GB", busy.Seconds()/gigabytes, seconds, low)
	}
	t.record("direct's throughput over nodeport's", rates["direct"]/rates["nodeport"], ratio, high)
	t.note("a packet is up to 64 KB here, as the lab's links offload segmentation")
}
