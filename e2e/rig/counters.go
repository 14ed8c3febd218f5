package rig

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"

	"github.com/keeplb/keeplb/e2e/lab"
)

// Strays is how many stray ACKs CountStrays sends.
const Strays = 20

var strayCounter = regexp.MustCompile(`\[(\d+):\d+\].*strays`)

// CountStrays sends stray ACKs to a public IPv4 VIP, and counts how often the nodes have received
// them once settle returns.
func (r *Rig) CountStrays(ctx context.Context, vip netip.Addr, settle func() error) (received int, err error) {
	rule := []string{"PREROUTING", "-t", "raw", "-d", vip.String(), "-p", "tcp", "--sport", "1100:1199", "-m", "comment", "--comment", "strays"}
	for _, node := range r.Nodes() {
		if _, err := node.Run(ctx, append([]string{"iptables", "-I"}, rule...)...); err != nil {
			return 0, err
		}
		defer func() {
			_, failure := node.Run(context.WithoutCancel(ctx), append([]string{"iptables", "-D"}, rule...)...)
			err = errors.Join(err, failure)
		}()
	}
	for i := range uint16(Strays) {
		if err := sendStray(r.Client, netip.AddrPortFrom(netip.MustParseAddr("198.18.2.10"), 1100+i), Port80(vip)); err != nil {
			return 0, err
		}
	}
	if err := settle(); err != nil {
		return 0, err
	}
	for _, node := range r.Nodes() {
		counts, err := readCounters(ctx, node, strayCounter, "iptables-save", "-c", "-t", "raw")
		if err != nil {
			return 0, err
		}
		received += int(counts[0])
	}
	return received, nil
}

// Sent is what has left a node.
type Sent struct{ Bytes, Packets float64 }

// SentBy sums what a node has sent on the interfaces named.
func SentBy(ctx context.Context, node lab.Node, interfaces ...string) (sum Sent, err error) {
	for _, name := range interfaces {
		// The first eight columns count what was received.
		row := regexp.MustCompile(`(?m)^ *` + regexp.QuoteMeta(name) + `:(?: +\d+){8} +(\d+) +(\d+)`)
		counts, err := readCounters(ctx, node, row, "cat", "/proc/net/dev")
		if err != nil {
			return Sent{}, err
		}
		sum.Bytes, sum.Packets = sum.Bytes+counts[0], sum.Packets+counts[1]
	}
	return sum, nil
}

// readCounters runs a program on a node, and returns the numbers that the pattern's groups match.
func readCounters(ctx context.Context, node lab.Node, pattern *regexp.Regexp, argv ...string) (counts []float64, err error) {
	out, err := node.Run(ctx, argv...)
	if err != nil {
		return nil, err
	}
	found := pattern.FindStringSubmatch(out)
	if found == nil {
		return nil, fmt.Errorf("on %s, %q prints nothing like %s", node.Name, argv, pattern)
	}
	for _, digits := range found[1:] {
		count, err := strconv.ParseFloat(digits, 64)
		if err != nil {
			return nil, err
		}
		counts = append(counts, count)
	}
	return counts, nil
}
