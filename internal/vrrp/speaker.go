package vrrp

import (
	"context"
	"encoding/json"
	"net"
	"sync"
	"time"

	"github.com/keeplb/keeplb/internal/election"
)

const redialAfter = 200 * time.Millisecond

// speakerLine keeps a connection to the node's speaker.
type speakerLine struct {
	socket string
	// orders gets each Order, and nil when the speaker is lost.
	orders chan *election.Order

	mu     sync.Mutex
	conn   net.Conn
	status election.Status
}

// run dials until ctx ends.
func (l *speakerLine) run(ctx context.Context) {
	for ctx.Err() == nil {
		if conn, err := net.Dial("unix", l.socket); err == nil {
			l.listen(ctx, conn)
		}
		select {
		case <-ctx.Done():
		case <-time.After(redialAfter):
		}
	}
}

func (l *speakerLine) listen(ctx context.Context, conn net.Conn) {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	defer func() { _ = conn.Close() }()
	l.mu.Lock()
	l.conn = conn
	l.send()
	l.mu.Unlock()

	for decoder := json.NewDecoder(conn); ; {
		order := new(election.Order)
		_ = conn.SetReadDeadline(time.Now().Add(election.Silence))
		if err := decoder.Decode(order); err != nil || order.Protocol != election.Protocol {
			order = nil
		}
		select {
		case l.orders <- order:
		case <-ctx.Done():
			return
		}
		if order == nil {
			return
		}
	}
}

// tell sends status now, and again on each new connection.
func (l *speakerLine) tell(status election.Status) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.status = status
	l.send()
}

func (l *speakerLine) send() {
	if l.conn == nil {
		return
	}
	_ = l.conn.SetWriteDeadline(time.Now().Add(election.Heartbeat))
	if err := json.NewEncoder(l.conn).Encode(l.status); err != nil {
		_ = l.conn.Close() // the reader then reports the loss
		l.conn = nil
	}
}
