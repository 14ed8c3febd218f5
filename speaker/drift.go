package speaker

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"time"

	"github.com/keeplb/keeplb/internal/report"
	"github.com/keeplb/keeplb/speaker/internal/routes"
	"github.com/keeplb/keeplb/speaker/internal/rules"
)

const (
	// A flush is noticed at the next check; an edit, at the next full reading.
	checkEvery    = 3 * time.Second
	checksPerRead = 5
)

// audit looks for drift in the rules. It runs apart from the forwarder, as reading a large
// cluster's rules can take longer than a failover may.
func (f *forwarder) audit(ctx context.Context) {
	ticker := time.NewTicker(checkEvery)
	defer ticker.Stop()
	for checks := 0; ; checks++ {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		account, _ := f.board.current()
		if len(account.plan.Balancers) == 0 {
			checks = -1 // the first load balancer gets a full reading at once
		}
		shadowed := maps.Clone(*f.shadowed.Load())
		for family, want := range account.rules {
			if len(want) == 0 || (checks%checksPerRead != 0 && rules.Intact(ctx, f.iptables(family), want)) {
				continue
			}
			dump, err := f.iptables(family).Save(ctx)
			if err != nil {
				slog.Warn("cannot check the rules", "error", err)
				continue
			}
			// The plan may have moved on meanwhile; the forwarder looks again before it counts.
			if shadowed[family] = dump.RepliesShadowed(); rules.NeedsRepair(want, dump) {
				f.drifted.Store(true)
			}
		}
		if !maps.Equal(shadowed, *f.shadowed.Load()) {
			f.shadowed.Store(&shadowed)
			f.invalidate()
		}
	}
}

func (f *forwarder) repairRules(ctx context.Context) {
	for _, keeper := range f.keepers {
		repaired, err := keeper.Repair(ctx)
		if err != nil {
			slog.Error("cannot repair the rules", "error", err)
			f.invalidate()
		} else {
			f.repaired(rulesDrift, repaired)
		}
	}
}

func (f *forwarder) repairRoutes() {
	if f.failure != nil || len(f.routes) == 0 {
		return
	}
	repaired, err := routes.Apply(f.routes)
	f.repaired(routesDrift, repaired)
	if err == nil {
		f.Touched, err = routes.HonourMarks(f.plan.Routes, f.Touched)
	}
	if err != nil {
		slog.Error("cannot repair the routes", "error", err)
	}
}

func (f *forwarder) addressRepaired(vip netip.Addr) {
	f.repaired(addressDrift, []report.Difference{{Action: report.Create, Object: report.AddressObject, Name: vip.String(), VIP: vip}})
}

// repaired counts and reports one repair: on the node, and on the Services that it concerned.
func (f *forwarder) repaired(kind driftKind, differences []report.Difference) {
	if len(differences) == 0 {
		return
	}
	f.metrics.driftRepairs.WithLabelValues(string(kind)).Inc()
	message := func(d report.Difference) string {
		return fmt.Sprintf("Something else changed keeplb's %s on node %s. The speaker had to %s %s %s (differences in all: %d). "+
			"If this repeats, look for a firewall or network manager that resets the node.", kind, f.Node, d.Action, d.Object, d.Name, len(differences))
	}
	slog.Warn(message(differences[0]))
	f.events.onNode(message(differences[0]))

	first := map[netip.Addr]report.Difference{}
	for _, d := range differences {
		if _, seen := first[d.VIP]; !seen {
			first[d.VIP] = d
		}
	}
	account, _ := f.board.current()
	for _, b := range account.view.Balancers {
		if d, concerned := first[b.Record.VIP]; concerned {
			for _, s := range b.Record.Services {
				f.events.onService(s, message(d))
			}
		}
	}
}
