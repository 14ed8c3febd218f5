package rig

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/keeplb/keeplb/e2e/lab"
)

// Load is a kind of traffic. It knows nothing of keeplb, so it measures any load balancer.
type Load struct {
	From lab.Host
	To   netip.AddrPort
	// PerSecond new connections are made, and Open ones each ask four times a second.
	PerSecond, Open int
	// UDP adds one flow of 20 datagrams a second.
	UDP bool
	// Patient makes a new connection repeat its SYN for Patience, not only for Timeout.
	Patient bool
}

// Steady is the traffic of the fault tests and the benchmark.
func (r *Rig) Steady(vip netip.Addr) Load {
	return Load{From: r.Client, To: Port80(vip), PerSecond: 100, Open: 60, UDP: true}
}

// Attempt is one new connection or datagram, or the fate of one open connection.
type Attempt struct {
	// At is when it began; for an open connection, when it broke.
	At time.Time
	Answer
	Err error
}

// Hung reports whether the client got no word at all, not even a reset.
func (a Attempt) Hung() bool {
	return errors.Is(a.Err, os.ErrDeadlineExceeded) || errors.Is(a.Err, context.DeadlineExceeded)
}

// Attempts is sorted by time.
type Attempts []Attempt

// Failed returns those that failed.
func (all Attempts) Failed() Attempts {
	return slices.DeleteFunc(slices.Clone(all), func(a Attempt) bool { return a.Err == nil })
}

// Unanswered returns the new connections that got no word to any of their SYNs.
func (all Attempts) Unanswered() Attempts {
	return slices.DeleteFunc(slices.Clone(all), func(a Attempt) bool {
		failure, ok := errors.AsType[*net.OpError](a.Err)
		return !ok || failure.Op != "dial" || !a.Hung()
	})
}

// Since returns those from a time on.
func (all Attempts) Since(at time.Time) Attempts {
	return slices.DeleteFunc(slices.Clone(all), func(a Attempt) bool { return a.At.Before(at) })
}

// Silence returns the longest run of failures, from the last success before it to the next one.
func (all Attempts) Silence() (longest time.Duration) {
	for i := 0; i < len(all); i++ {
		from := all[max(0, i-1)].At
		failing := all[i].Err != nil
		for i < len(all)-1 && all[i].Err != nil {
			i++
		}
		if failing {
			longest = max(longest, all[i].At.Sub(from))
		}
	}
	return longest
}

// LastFailure returns how long after a time the last failure began, or 0.
func (all Attempts) LastFailure(after time.Time) time.Duration {
	if failed := all.Since(after).Failed(); len(failed) > 0 {
		return failed[len(failed)-1].At.Sub(after)
	}
	return 0
}

func (all Attempts) String() string {
	failed := all.Failed()
	if len(failed) == 0 {
		return fmt.Sprintf("0 of %d failed", len(all))
	}
	first, last := failed[0], failed[len(failed)-1]
	return fmt.Sprintf("%d of %d failed, from %s (%v) to %s (%v)", len(failed), len(all),
		first.At.UTC().Format("15:04:05.000"), first.Err, last.At.UTC().Format("15:04:05.000"), last.Err)
}

// Result is what the client saw.
type Result struct{ New, Open, Datagrams Attempts }

func (r Result) String() string {
	return fmt.Sprintf("new connections: %s; open connections: %s; datagrams: %s", r.New, r.Open, r.Datagrams)
}

// Traffic is a Load in progress.
type Traffic struct {
	stop context.CancelFunc
	wg   sync.WaitGroup

	mu     sync.Mutex
	result Result
}

// A run that nobody stops ends by itself.
const longestRun = 20 * time.Minute

// Start opens the open connections, and then keeps the Load going until Stop.
func (l Load) Start(ctx context.Context) (*Traffic, error) {
	running, stop := context.WithTimeout(ctx, longestRun)
	t := &Traffic{stop: stop}
	open := func(network string, use func(*Session, Answer)) error {
		session, err := Open(ctx, l.From, network, l.To)
		if err != nil {
			return err
		}
		first, err := session.Ask(Timeout)
		if err != nil {
			return errors.Join(err, session.Close())
		}
		t.wg.Go(func() {
			use(session, first)
			_ = session.Close()
		})
		return nil
	}
	var err error
	for i := 0; i < l.Open && err == nil; i++ {
		err = open("tcp", func(s *Session, first Answer) { t.keepOpen(running, s, first) })
	}
	if l.UDP && err == nil {
		err = open("udp", func(s *Session, _ Answer) {
			every(running, 50*time.Millisecond, func() { t.try(&t.result.Datagrams, func() (Answer, error) { return s.Ask(200 * time.Millisecond) }) })
		})
	}
	if err != nil {
		t.Stop()
		return nil, fmt.Errorf("starting traffic to %s: %w", l.To, err)
	}
	if l.PerSecond > 0 {
		timeout := Timeout
		if l.Patient {
			timeout = Patience
		}
		call := func() (Answer, error) { return callWithin(ctx, timeout, l.From, "tcp", l.To) }
		t.wg.Go(func() {
			every(running, time.Second/time.Duration(l.PerSecond), func() {
				t.wg.Go(func() { t.try(&t.result.New, call) })
			})
		})
	}
	return t, nil
}

func every(ctx context.Context, period time.Duration, do func()) {
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			do()
		}
	}
}

func (t *Traffic) try(into *Attempts, do func() (Answer, error)) {
	attempt := Attempt{At: time.Now()}
	attempt.Answer, attempt.Err = do()
	t.record(into, attempt)
}

func (t *Traffic) record(into *Attempts, attempt Attempt) {
	t.mu.Lock()
	defer t.mu.Unlock()
	*into = append(*into, attempt)
}

// keepOpen asks until the connection breaks, and once more after the end of the run.
func (t *Traffic) keepOpen(running context.Context, session *Session, first Answer) {
	fate := Attempt{Answer: first}
	// Only a packet can draw a reset, and a client whose request was acknowledged sends none.
	if tcp, ok := session.Conn.(*net.TCPConn); ok {
		fate.Err = tcp.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 20})
	}
	for last := false; !last && fate.Err == nil; {
		last = Sleep(running, 250*time.Millisecond) != nil
		_, fate.Err = session.Ask(8 * time.Second) // five retransmissions
	}
	fate.At = time.Now()
	t.record(&t.result.Open, fate)
}

// SoFar returns the attempts that have ended.
func (t *Traffic) SoFar() Result {
	t.mu.Lock()
	defer t.mu.Unlock()
	sorted := func(all Attempts) Attempts {
		return slices.SortedFunc(slices.Values(all), func(a, b Attempt) int { return cmp.Compare(a.At.Sub(b.At), 0) })
	}
	return Result{New: sorted(t.result.New), Open: sorted(t.result.Open), Datagrams: sorted(t.result.Datagrams)}
}

// Stop ends the traffic, waits for every attempt, and returns them all.
func (t *Traffic) Stop() Result {
	t.stop()
	t.wg.Wait()
	return t.SoFar()
}
