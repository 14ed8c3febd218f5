// Package neighbor speaks ARP and NDP on the links in use, and overhears VRRP.
package neighbor

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/keeplb/keeplb/speaker/internal/links"
)

// A send must not stall a takeover behind a link whose queue is full.
const writeTimeout = 20 * time.Millisecond

// Claim is another host's word that it has an address.
type Claim struct {
	Link    string
	Address netip.Addr
	MAC     net.HardwareAddr
	// Announced is set if nobody asked.
	Announced bool
}

// Port is one link in one family.
type Port struct {
	Link string
	IPv6 bool
}

// protocol is ARP or NDP on one link.
type protocol interface {
	announce(vip netip.Addr) error
	ask(target, from netip.Addr, mac net.HardwareAddr) error
	// read returns the next claim, or an error once the socket is closed.
	read() (Claim, error)
	Close() error
}

type socket struct {
	protocol
	link links.Link
}

// Wire holds a socket for each Port in use.
type Wire struct {
	heard   func(Claim)
	readers sync.WaitGroup

	mu      sync.Mutex
	sockets map[Port]socket
}

// NewWire returns a Wire that passes each claim of another host to heard.
func NewWire(heard func(Claim)) *Wire { return &Wire{heard: heard, sockets: map[Port]socket{}} }

// Use opens the sockets that are missing and closes the others. It returns the ports that failed.
func (w *Wire) Use(ports map[Port]links.Link) map[Port]error {
	w.mu.Lock()
	defer w.mu.Unlock()
	for port, s := range w.sockets {
		if link, used := ports[port]; !used || link.Index != s.link.Index || !bytes.Equal(link.MAC, s.link.MAC) {
			// Closing a packet socket waits for the kernel's readers.
			w.readers.Go(func() { _ = s.Close() })
			delete(w.sockets, port)
		}
	}
	failed := map[Port]error{}
	for port, link := range ports {
		if _, open := w.sockets[port]; open {
			continue
		}
		dial := dialARP
		if port.IPv6 {
			dial = dialNDP
		}
		p, err := dial(&net.Interface{Index: link.Index, Name: link.Name, HardwareAddr: link.MAC})
		if err != nil {
			failed[port] = err
			continue
		}
		w.sockets[port] = socket{p, link}
		w.readers.Go(func() { w.listen(p, link) })
	}
	return failed
}

func (w *Wire) listen(p protocol, link links.Link) {
	for {
		claim, err := p.read()
		if err != nil {
			return
		}
		if claim.Link = link.Name; !bytes.Equal(claim.MAC, link.MAC) {
			w.heard(claim)
		}
	}
}

// Close closes every socket.
func (w *Wire) Close() {
	w.Use(nil)
	w.readers.Wait()
}

func (w *Wire) socket(link string, like netip.Addr) (socket, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	s, open := w.sockets[Port{link, like.Is6()}]
	if !open {
		return socket{}, fmt.Errorf("no socket is open on %s", link)
	}
	return s, nil
}

// Announce tells the link's hosts that the VIP is here.
func (w *Wire) Announce(link string, vip netip.Addr) error {
	s, err := w.socket(link, vip)
	if err != nil {
		return err
	}
	return s.announce(vip)
}

// Probe asks who has a VIP, in a way that teaches nobody an address of ours.
func (w *Wire) Probe(link string, vip netip.Addr) error {
	s, err := w.socket(link, vip)
	if err != nil {
		return err
	}
	return s.ask(vip, netip.IPv4Unspecified(), nil)
}

// Ask asks a gateway for its own address; with its MAC, no other host is disturbed.
func (w *Wire) Ask(link string, gateway netip.Addr, mac net.HardwareAddr) error {
	s, err := w.socket(link, gateway)
	if err != nil {
		return err
	}
	return s.ask(gateway, links.Source(s.link.Addresses), mac)
}
