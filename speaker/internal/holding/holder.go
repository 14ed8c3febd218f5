package holding

import (
	"context"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/keeplb/keeplb/internal/election"
	"github.com/keeplb/keeplb/internal/report"
	"github.com/keeplb/keeplb/speaker/internal/neighbor"
)

const (
	tick         = 100 * time.Millisecond
	inspectEvery = 2 * time.Second
	// LongLifetime keeps a VIP that has no standby through a slow upgrade of its speaker.
	LongLifetime = 10 * time.Minute
)

// Config connects a Holder to the node and to the rest of the speaker.
type Config struct {
	Node      string
	Socket    string
	Addresses Addresses
	Wire      Wire
	Adverts   Adverts
	// Known has the VIPs of an earlier speaker, each with whether it was activated.
	Known map[netip.Addr]bool
	// Changed gets every Standing whenever one has changed. It must not call the Holder.
	Changed func(map[netip.Addr]Standing)
	// Repaired is told of each VIP that had to be put back.
	Repaired func(netip.Addr)
}

// Holder runs every seat of the node.
type Holder struct {
	Config
	wake chan struct{}

	mu        sync.Mutex
	world     World
	seats     map[netip.Addr]*seat
	pods      map[netip.Addr][]*pod
	standings map[netip.Addr]Standing
	elections map[electionKey]*seat
	inspectAt time.Time
}

type electionKey struct {
	link int
	to   netip.Addr
	vrid uint8
}

// New returns a Holder. Call Update before Run.
func New(config Config) *Holder {
	h := &Holder{Config: config, wake: make(chan struct{}, 1), seats: map[netip.Addr]*seat{}, pods: map[netip.Addr][]*pod{}}
	for vip, activated := range config.Known {
		h.seats[vip] = &seat{vip: vip, node: h.Node, watch: watch{activated: activated}}
	}
	return h
}

// Update replaces the World.
func (h *Holder) Update(world World) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.world, h.elections = world, map[electionKey]*seat{}
	for vip, post := range world.Posts {
		if h.seats[vip] == nil {
			h.seats[vip] = &seat{vip: vip, node: h.Node}
			h.inspectAt = time.Time{}
		}
		if venue := post.Venue; len(venue.Peers) > 0 {
			h.elections[electionKey{post.Link.Index, venue.Source, venue.Identity.VRID}] = h.seats[vip]
		} else if venue.Interface != "" {
			h.elections[electionKey{post.Link.Index, venue.Identity.Multicast(venue.Source), venue.Identity.VRID}] = h.seats[vip]
		}
	}
	h.nudge()
}

// Heard takes another host's ARP or NDP packet.
func (h *Holder) Heard(claim neighbor.Claim) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if s := h.seats[claim.Address]; s != nil && h.world.Posts[claim.Address].Link.Name == claim.Link {
		s.heardClaim(claim, h.world.NodeMACs[claim.MAC.String()], time.Now())
	}
}

func (h *Holder) nudge() {
	select {
	case h.wake <- struct{}{}:
	default:
	}
}

// Run serves the election pods until ctx ends. It leaves the addresses in place.
func (h *Holder) Run(ctx context.Context) error {
	h.pass(time.Now())
	stop, err := h.serve()
	if err != nil {
		return err
	}
	defer stop()
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			h.bequeath()
			return nil
		case <-h.wake:
		case <-ticker.C:
		}
		h.pass(time.Now())
	}
}

func (h *Holder) pass(now time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.Adverts.Drain(func(advert neighbor.Advert) {
		if s := h.elections[electionKey{advert.LinkIndex, advert.To, advert.VRID}]; s != nil {
			s.heardAdvert(advert.Source, h.world.NodeAddresses[advert.Source], now)
		}
	})
	if !now.Before(h.inspectAt) {
		h.inspectAt = now.Add(inspectEvery)
		h.inspect(now)
	}
	var changes map[netip.Addr]Standing
	change := func() {
		if changes == nil {
			changes = make(map[netip.Addr]Standing, len(h.seats))
			maps.Copy(changes, h.standings)
		}
	}
	for vip, s := range h.seats {
		post, posted := h.world.Posts[vip]
		if !posted {
			post.Unfit = unknownVIP
		}
		h.perform(s, post, s.step(post, h.status(vip), now), now)
		was, is := h.standings[vip], s.standing(post, now)
		if !posted && s.on == 0 {
			change()
			delete(h.seats, vip)
			delete(changes, vip)
		} else if was.Role != is.Role || was.Activated != is.Activated || !slices.Equal(was.Problems, is.Problems) {
			change()
			changes[vip] = is
			logChange(vip, was, is)
		}
	}
	if changes != nil {
		h.standings = changes
		h.Changed(changes)
	}
}

const unknownVIP = "no load balancer has this address; is the controller running?"

func logChange(vip netip.Addr, was, is Standing) {
	if was.Role != is.Role && (was.Role != "" || is.Role != report.Bystander) {
		slog.Info("role changed", "vip", vip, "role", is.Role, "was", was.Role)
	}
	for _, problem := range is.Problems {
		if !slices.Contains(was.Problems, problem) {
			slog.Warn(problem.Message, "vip", vip, "reason", problem.Reason)
		}
	}
}

func (h *Holder) perform(s *seat, post Post, d deeds, now time.Time) {
	if d.removeFrom != 0 {
		if err := h.Addresses.Remove(s.vip, d.removeFrom); err != nil {
			slog.Error("the address stays until its lifetime ends", "error", err)
		}
	}
	if d.addTo != 0 {
		if err := h.Addresses.Add(s.vip, d.addTo, lifetime); err != nil {
			s.failed(err, now)
			return
		}
	}
	if d.announce {
		if err := h.Wire.Announce(post.Link.Name, s.vip); err != nil {
			slog.Warn("announcing failed; it will be repeated", "vip", s.vip, "error", err)
		}
	}
	if d.probe && h.Wire.Probe(post.Link.Name, s.vip) != nil {
		s.unheard-- // a probe that never left proves no silence
	}
	for _, p := range h.pods[s.vip] {
		p.command(d.order)
	}
}

// inspect compares the seats with the kernel. It adopts what an earlier speaker left.
func (h *Holder) inspect(now time.Time) {
	found, err := h.Addresses.List()
	if err != nil {
		slog.Warn("cannot check the addresses", "error", err)
		return
	}
	for vip, s := range h.seats {
		post := h.world.Posts[vip]
		address, exists := found[vip]
		s.squatted = exists && !address.Expiring && address.Link == post.Link.Index
		if s.squatted && !s.activated {
			// Clients have no answer from the moment that it goes, so the next look comes soon.
			h.inspectAt = now.Add(probeFast)
		}
		switch {
		case address.Expiring:
			s.on, s.withheld = address.Link, false
		case s.on != 0 && s.role == report.Holder && post.Paused:
			s.on, s.withheld = 0, !exists
		case s.on != 0 && s.role == report.Holder:
			s.on = 0
			h.Repaired(vip)
		default:
			s.on = 0
		}
	}
}

// bequeath sets the lifetimes for the time without a speaker. With a standby, the address goes
// soon after keepalived has given up waiting and the standby has taken over.
func (h *Holder) bequeath() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for vip, s := range h.seats {
		post, life := h.world.Posts[vip], LongLifetime
		if post.PeerStandsBy || post.PeerHolds {
			life = election.Grace + 3*time.Second
		}
		if s.on == 0 {
			continue
		}
		var err error
		if s.role == report.Leaving && post.PeerHolds {
			err = h.Addresses.Remove(vip, s.on)
		} else {
			err = h.Addresses.Add(vip, s.on, life)
		}
		if err != nil {
			slog.Error("cannot set the address's last lifetime", "error", err)
		}
	}
}
