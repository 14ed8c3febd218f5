package conntrack

import (
	"context"
	"log/slog"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/keeplb/keeplb/internal/record"
	"github.com/keeplb/keeplb/speaker/internal/plan"
)

const (
	// answerWithin spares a handshake in progress, and still ends before the client's second SYN.
	answerWithin = 250 * time.Millisecond
	// lookAgainAfter gives the kube-proxy behind a NodePort time to drop a pod too.
	lookAgainAfter = 3 * time.Second
	// restFactor keeps the looks to a small share of a core, however large the kernel's table.
	restFactor = 25
)

// Unsticker deletes stuck TCP flows: those whose SYN went to a member that does not answer. The
// kernel would keep such a flow for two minutes, and send the client's further SYNs the same way,
// as well as any new connection from that port. The member may be a live NodePort with a dead pod
// behind it, so a flow is judged by its silence alone.
type Unsticker struct {
	unanswered func(visit func(Flow) (remove bool)) (removed int, err error)
	wake       chan struct{}
	listeners  atomic.Pointer[map[netip.AddrPort]members]
}

type members struct{ inside, outside []netip.AddrPort }

// NewUnsticker returns an Unsticker that reaches the kernel by unanswered, such as SweepUnanswered.
func NewUnsticker(unanswered func(visit func(Flow) (remove bool)) (removed int, err error)) *Unsticker {
	u := &Unsticker{unanswered: unanswered, wake: make(chan struct{}, 1)}
	u.listeners.Store(&map[netip.AddrPort]members{})
	return u
}

// Follow takes a plan whose rules are now in the kernel. It never blocks.
func (u *Unsticker) Follow(p plan.Plan) {
	listeners := tcpListeners(p)
	if was := u.listeners.Swap(&listeners); strands(*was, listeners) {
		select {
		case u.wake <- struct{}{}:
		default:
		}
	}
}

// tcpListeners includes this node's NodePorts, where a flow through another holder has its other half.
func tcpListeners(p plan.Plan) map[netip.AddrPort]members {
	listeners := map[netip.AddrPort]members{}
	for _, b := range p.Balancers {
		for _, s := range b.Services {
			for _, l := range s.Listeners {
				if l.Protocol != record.TCP || s.Proxied {
					continue
				}
				listeners[netip.AddrPortFrom(b.VIP, l.Port)] = members{l.Inside, l.Outside}
				if l.NodePort != 0 {
					listeners[netip.AddrPortFrom(b.Self, l.NodePort)] = members{inside: l.Inside}
				}
			}
		}
	}
	return listeners
}

// strands reports whether a change may leave flows stuck: a member has gone, or a listener is new,
// and the SYNs that came before it were not translated.
func strands(was, now map[netip.AddrPort]members) bool {
	for key, is := range now {
		if before, existed := was[key]; !existed || lacks(is.inside, before.inside) || lacks(is.outside, before.outside) {
			return true
		}
	}
	return false
}

// Run works until ctx ends. It reads the kernel's table only after a change that strands.
func (u *Unsticker) Run(ctx context.Context) {
	var again <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-u.wake:
			again = time.After(lookAgainAfter)
		case <-again:
		}
		spent, err := u.unstick(ctx)
		if err != nil {
			slog.Warn("cannot delete unanswered connections; retrying", "error", err)
			again = time.After(lookAgainAfter)
		}
		pause(ctx, restFactor*spent)
	}
}

// unstick deletes the flows that are unanswered at two looks, and returns how long it looked.
func (u *Unsticker) unstick(ctx context.Context) (spent time.Duration, err error) {
	listeners, waiting := *u.listeners.Load(), map[uint32]bool{}
	look := func(stuck func(id uint32) bool) error {
		defer func(began time.Time) { spent += time.Since(began) }(time.Now())
		_, err := u.unanswered(func(flow Flow) bool {
			_, ours := listeners[flow.Listener]
			return ours && flow.Protocol == record.TCP && stuck(flow.ID)
		})
		return err
	}
	err = look(func(id uint32) bool {
		waiting[id] = true
		return false
	})
	if err == nil && len(waiting) > 0 && pause(ctx, answerWithin) {
		err = look(func(id uint32) bool { return waiting[id] })
	}
	return spent, err
}

// pause reports whether the whole time has passed.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
