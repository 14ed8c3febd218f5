package speaker

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"reflect"
	"sync/atomic"
	"time"

	"github.com/keeplb/keeplb/internal/report"
	"github.com/keeplb/keeplb/speaker/internal/cluster"
	"github.com/keeplb/keeplb/speaker/internal/conntrack"
	"github.com/keeplb/keeplb/speaker/internal/holding"
	"github.com/keeplb/keeplb/speaker/internal/links"
	"github.com/keeplb/keeplb/speaker/internal/liveness"
	"github.com/keeplb/keeplb/speaker/internal/neighbor"
	"github.com/keeplb/keeplb/speaker/internal/peers"
	"github.com/keeplb/keeplb/speaker/internal/plan"
	"github.com/keeplb/keeplb/speaker/internal/routes"
	"github.com/keeplb/keeplb/speaker/internal/rules"
)

const (
	forwardTick = 250 * time.Millisecond
	lookEvery   = 2 * time.Second
	retryEvery  = time.Second
	saveEvery   = 500 * time.Millisecond
	// apiPatience is how long a new speaker waits for the API server before it uses the snapshot.
	apiPatience = 3 * time.Second
	// settleAfter covers the kubelet's first reports and kube-proxy's first sync after a boot.
	settleAfter = 10 * time.Second
)

// forwarder is the loop that observes, plans and applies. The snapshot is its state.
type forwarder struct {
	Config
	snapshot
	snapshotPath string
	marks        rules.Marks
	backend      rules.Backend

	watcher   *cluster.Watcher
	peers     *peers.Peers
	prober    *liveness.Prober
	wire      *neighbor.Wire
	holder    *holding.Holder
	board     *board
	sweeper   *sweeper
	unsticker *conntrack.Unsticker
	metrics   *metrics
	events    *events
	keepers   map[rules.Family]*rules.Keeper

	wake                      chan struct{}
	stale, viewStale, drifted atomic.Bool
	shadowed                  atomic.Pointer[map[rules.Family]bool]
	// started is closed after the first attempt to apply.
	started chan struct{}

	missing                 map[plan.Feature]bool
	links                   links.Set
	plan                    plan.Plan
	routes                  routes.Set
	applied                 map[netip.Addr]string    // the digest of each VIP's rules in the kernel
	cutSince                map[netip.Addr]time.Time // when each VIP's health turned bad
	failure                 error
	lookAt, retryAt, saveAt time.Time
	unsaved, settled        bool
}

func newForwarder(config Config, marks rules.Marks, backend rules.Backend, snapshotPath string) *forwarder {
	f := &forwarder{
		Config: config, snapshot: loadSnapshot(snapshotPath), snapshotPath: snapshotPath, marks: marks, backend: backend,
		keepers: map[rules.Family]*rules.Keeper{}, wake: make(chan struct{}, 1), started: make(chan struct{}),
		applied: map[netip.Addr]string{}, unsticker: conntrack.NewUnsticker(conntrack.Sweep),
	}
	for _, family := range families {
		f.keepers[family] = rules.NewKeeper(f.iptables(family))
	}
	// These are in the kernel already, so a failure to change them is no reason to give up a VIP.
	for _, b := range f.View.Balancers {
		f.applied[b.Record.VIP] = b.Digest
	}
	f.shadowed.Store(&map[rules.Family]bool{})
	f.board = newBoard(config.Node, f.Carrying)
	f.sweeper = newSweeper(f.board, marks)
	f.metrics = newMetrics(f)
	return f
}

func (f *forwarder) iptables(family rules.Family) rules.IPTables {
	return rules.IPTables{Family: family, Backend: f.backend}
}

// invalidate asks for a new plan. It never blocks.
func (f *forwarder) invalidate() {
	f.stale.Store(true)
	select {
	case f.wake <- struct{}{}:
	default:
	}
}

func (f *forwarder) clusterChanged() {
	f.viewStale.Store(true)
	f.invalidate()
}

func (f *forwarder) run(ctx context.Context) {
	f.missing = rules.MissingFeatures(ctx, f.iptables(rules.IPv4))
	for feature := range f.missing {
		slog.Warn("the kernel lacks an extension, so what needs it is off", "modules", feature)
	}
	if !f.awaitView(ctx) || !f.awaitLinks(ctx) {
		return
	}
	f.stale.Store(true)
	f.step(ctx, time.Now())
	close(f.started)
	f.clearOtherBackend(ctx)

	ticker := time.NewTicker(forwardTick)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			f.saveSnapshot()
			return
		case <-f.wake:
		case <-ticker.C:
		}
		f.step(ctx, time.Now())
	}
}

// awaitView returns once there is a whole view to work from, so that nothing is removed for
// want of one.
func (f *forwarder) awaitView(ctx context.Context) bool {
	for patience := time.After(apiPatience); ; {
		if _, full := f.watcher.View(time.Now()); full {
			return true
		}
		select {
		case <-ctx.Done():
			return false
		case <-f.wake:
		case <-patience:
			if f.Version != 0 {
				slog.Warn("the API server is away; working from the snapshot")
				return true
			}
			slog.Warn("waiting for the API server")
		}
	}
}

// awaitLinks returns once the links have been read. A listing fails if the kernel changes it
// meanwhile, and a plan with no link would take every VIP off the node.
func (f *forwarder) awaitLinks(ctx context.Context) bool {
	for !f.observeLinks() {
		select {
		case <-ctx.Done():
			return false
		case <-time.After(forwardTick):
		}
	}
	return true
}

// clearOtherBackend removes what a speaker left before the host changed its backend.
func (f *forwarder) clearOtherBackend(ctx context.Context) {
	for _, family := range families {
		if err := rules.NewKeeper(rules.IPTables{Family: family, Backend: f.backend.Other()}).Apply(ctx, nil); err != nil {
			slog.Debug("cannot read the other iptables backend", "error", err)
		}
	}
}

func (f *forwarder) step(ctx context.Context, now time.Time) {
	stale := f.stale.Swap(false)
	if f.viewStale.Swap(false) {
		if view, full := f.watcher.View(now); full {
			if f.View = view; f.Synced.IsZero() {
				f.Synced = now
			}
		}
	}
	looking := !now.Before(f.lookAt)
	if looking {
		f.lookAt = now.Add(lookEvery)
		stale = f.observeLinks() || stale
	}
	settled := !f.Synced.IsZero() && now.Sub(f.Synced) >= settleAfter
	stale = stale || settled != f.settled || f.plan.Unsettled || f.reviving() || (f.failure != nil && !now.Before(f.retryAt))
	f.settled = settled

	if stale {
		f.converge(ctx, now)
	} else if looking {
		f.useWire()
		f.repairRoutes()
	}
	if f.drifted.Swap(false) {
		f.repairRules(ctx)
	}
	if f.unsaved && !now.Before(f.saveAt) {
		f.saveAt = now.Add(saveEvery)
		f.saveSnapshot()
	}
}

func (f *forwarder) reviving() bool {
	for _, death := range f.Deaths {
		if !death.Back.IsZero() {
			return true
		}
	}
	return false
}

func (f *forwarder) observeLinks() (changed bool) {
	vips := map[netip.Addr]bool{}
	for _, b := range f.View.Balancers {
		vips[b.Record.VIP] = true
	}
	for vip := range f.applied {
		vips[vip] = true
	}
	set, err := links.Observe(func(addr netip.Addr) bool { return vips[addr] })
	if err != nil {
		slog.Warn("keeping the last view of the links", "error", err)
		f.lookAt = time.Time{}
		return false
	}
	changed, f.links = !reflect.DeepEqual(set, f.links), set
	return changed
}

func (f *forwarder) converge(ctx context.Context, now time.Time) {
	f.followPeers(ctx)
	var reachable map[string]report.Summary
	f.Peers, reachable = f.peers.Summaries()
	f.States = f.prober.States()
	if len(f.plan.Segments) > 0 {
		f.Deaths = liveness.Deaths(f.Deaths, f.plan.Segments[0], f.States, reachable, now)
	} else if len(f.View.Balancers) == 0 {
		f.Deaths = nil
	}
	f.plan, f.Memory = plan.Make(f.inputs(now), f.Memory)
	f.useWire()
	f.prober.Watch(f.plan.Segments, f.board.hasPart())

	// A lost link must reach the elections without waiting for iptables.
	world := f.world(reachable)
	f.holder.Update(world)
	wanted := map[rules.Family]rules.Ruleset{}
	for _, family := range families {
		wanted[family] = rules.Render(f.plan, family, f.marks)
	}
	before := len(f.applied)
	fresh := f.apply(ctx, wanted, now)
	if fresh || before != len(f.applied) {
		f.holder.Update(f.world(reachable))
	}
	if f.failure == nil {
		f.sweeper.follow(conntrack.NewPolicy(f.plan, f.marks, f.View.Nodes, f.deadAddresses(now)).Severing(f.severed(world, now)))
		f.unsticker.Follow(f.plan)
	}
	f.board.setForwarding(f.forwarding(wanted))
	f.unsaved = true
}

func (f *forwarder) inputs(now time.Time) plan.Inputs {
	in := plan.Inputs{
		Self: f.Node, Now: now, View: f.View, Links: f.links, Peers: f.Peers, Missing: f.missing,
		Dead: map[string]bool{}, Silent: map[netip.Addr]bool{}, Absent: map[netip.Addr]bool{},
		IgnoreExclude: f.IgnoreExclude, MaxRoutes: f.marks.Routes(),
	}
	for node := range f.Deaths {
		in.Dead[node] = true
	}
	for addr, state := range f.States {
		in.Silent[addr], in.Absent[addr] = state == liveness.Down, state == liveness.Mute
	}
	return in
}

// apply reports whether the rules of some VIP are in the kernel for the first time.
func (f *forwarder) apply(ctx context.Context, wanted map[rules.Family]rules.Ruleset, now time.Time) (fresh bool) {
	routing := f.applyRoutes()
	failures, applied := []error{routing}, map[netip.Addr]string{}
	for _, family := range families {
		err := f.keepers[family].Apply(ctx, wanted[family])
		kept := false
		for vip, digest := range f.applied {
			if err != nil && familyOf(vip) == family {
				applied[vip], kept = digest, true
			}
		}
		// A node without IPv6 has no ip6tables, and needs none until there is such a VIP.
		if kept || len(wanted[family]) > 0 || family == rules.IPv4 {
			failures = append(failures, err)
		}
		for _, b := range f.plan.Balancers {
			if err == nil && familyOf(b.VIP) == family {
				applied[b.VIP], fresh = b.Digest, fresh || f.applied[b.VIP] == ""
			}
		}
	}
	f.applied, f.failure, f.retryAt = applied, errors.Join(failures...), now.Add(retryEvery)
	f.metrics.syncSeconds.Observe(time.Since(now).Seconds())
	if f.failure != nil && ctx.Err() == nil {
		f.metrics.syncErrors.Inc()
		slog.Error("cannot apply the plan; retrying", "error", f.failure)
	}
	return fresh
}

func (f *forwarder) applyRoutes() error {
	wanted := routes.Render(f.plan.Routes, f.marks)
	if f.routes != nil && f.failure == nil && len(routes.Differences(wanted, f.routes)) == 0 {
		return nil
	}
	f.routes = wanted
	_, err := routes.Apply(wanted)
	var marking error
	f.Touched, marking = routes.HonourMarks(f.plan.Routes, f.Touched)
	return errors.Join(err, marking)
}

func (f *forwarder) followPeers(ctx context.Context) {
	speakers := map[string]netip.AddrPort{}
	for _, node := range f.View.Nodes {
		if node.Name != f.Node && len(node.Addresses) > 0 {
			speakers[node.Name] = netip.AddrPortFrom(node.Addresses[0], f.Listen.Port())
		}
	}
	f.peers.Follow(ctx, speakers)
}

func (f *forwarder) useWire() {
	ports := map[neighbor.Port]links.Link{}
	for _, b := range f.plan.Balancers {
		ports[neighbor.Port{Link: b.Link.Name, IPv6: b.VIP.Is6()}] = b.Link
	}
	for _, segment := range f.plan.Segments {
		for _, gateway := range segment.Gateways {
			ports[neighbor.Port{Link: segment.Link.Name, IPv6: gateway.Is6()}] = segment.Link
		}
	}
	maps.DeleteFunc(ports, func(port neighbor.Port, _ links.Link) bool { return port.Link == "" })
	for port, err := range f.wire.Use(ports) {
		slog.Warn("cannot listen for neighbours; retrying", "link", port.Link, "ipv6", port.IPv6, "error", err)
	}
}

func (f *forwarder) saveSnapshot() {
	f.Activated, f.Carrying = f.board.keepsakes()
	s := f.snapshot
	// A successor trusts that the snapshot's load balancers are in the kernel.
	s.View.Balancers = nil
	for _, b := range f.View.Balancers {
		if f.applied[b.Record.VIP] != "" {
			s.View.Balancers = append(s.View.Balancers, b)
		}
	}
	if f.unsaved = false; s.save(f.snapshotPath) != nil {
		slog.Warn("cannot write the snapshot; a restart will need the API server", "path", f.snapshotPath)
	}
}
