package plan

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/keeplb/keeplb/internal/record"
	"github.com/keeplb/keeplb/speaker/internal/cluster"
)

// serve replaces the load balancers with one in each portable subnet 198.18.n.0/24.
func (w *world) serve(subnets ...int) {
	w.View.Balancers = nil
	for _, n := range subnets {
		cidr := prefix(fmt.Sprintf("198.18.%d.0/24", n))
		gateway := cidr.Addr().Next()
		w.View.Balancers = append(w.View.Balancers, cluster.Balancer{Record: record.Record{VIP: gateway.Next(), Network: record.Network{CIDR: cidr, Gateway: gateway}}})
	}
}

func (w *world) expectRoutes(t *testing.T, want string) {
	t.Helper()
	var got []string
	p := w.plan()
	for _, b := range p.Balancers {
		at := slices.IndexFunc(p.Routes, func(r Route) bool { return r.Number == b.Route })
		if b.Link.Name == "" || at < 0 {
			got = append(got, reasons(b))
		} else {
			got = append(got, strings.TrimSpace(fmt.Sprint(b.Route, " via ", p.Routes[at].Gateway, " ", reasons(b))))
		}
	}
	if strings.Join(got, ", ") != want {
		t.Errorf("got %q, want %q", strings.Join(got, ", "), want)
	}
}

func TestARouteKeepsItsNumber(t *testing.T) {
	w := newWorld("a", record.Pod, "b")
	w.expectRoutes(t, "0 via 192.0.2.254")
	w.serve(5, 7)
	w.expectRoutes(t, "0 via 198.18.5.1, 1 via 198.18.7.1")
	w.serve(3, 5, 7)
	w.expectRoutes(t, "2 via 198.18.3.1, 0 via 198.18.5.1, 1 via 198.18.7.1")
	w.serve(7)
	w.expectRoutes(t, "1 via 198.18.7.1")
	w.Absent[addr("198.18.7.1")] = true
	w.expectRoutes(t, "1 via 192.0.2.254 GatewaySilent")
}

func TestRunningOutOfRouteNumbers(t *testing.T) {
	w := newWorld("a", record.Pod, "b")
	w.MaxRoutes = 1
	w.serve(5)
	w.plan()
	w.serve(3, 5, 7)
	w.View.Balancers[2].Record.Network.Private = true
	w.expectRoutes(t, "0 via 198.18.5.1, 0 via 198.18.5.1, NoInterface")
}

func TestSourcesCoverTheirVIPsAndNoOtherAddressOfTheNode(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld("a", record.Pod, "")
		w.View.Balancers = nil
		vips := rapid.SliceOfNDistinct(rapid.Custom(func(t *rapid.T) netip.Addr {
			network := rapid.SampledFrom([]string{"9.0.0.", "10.0.0.", "192.0.2.", "203.0.113."}).Draw(t, "network")
			return addr(fmt.Sprint(network, rapid.IntRange(2, 250).Draw(t, "host")))
		}), 1, 30, rapid.ID).Draw(t, "vips")
		slices.SortFunc(vips, netip.Addr.Compare)
		for _, vip := range vips {
			network := record.Network{Interface: rapid.SampledFrom([]string{"public", "private"}).Draw(t, "link")}
			w.View.Balancers = append(w.View.Balancers, cluster.Balancer{Record: record.Record{VIP: vip, Network: network}})
		}
		p := w.plan()
		want := map[netip.Addr][]int{addr("0.0.0.0"): nil, addr("127.0.0.1"): nil, addr("10.0.0.1"): nil, addr("192.0.2.1"): nil}
		for _, b := range p.Balancers {
			want[b.VIP] = []int{b.Route}
		}
		for source, want := range want {
			var got []int
			for _, route := range p.Routes {
				if slices.ContainsFunc(route.Sources, func(s netip.Prefix) bool { return s.Contains(source) }) {
					got = append(got, route.Number)
				}
			}
			if !slices.Equal(got, want) {
				t.Fatalf("%s uses routes %v, want %v", source, got, want)
			}
		}
	})
}

func TestAWholeSubnetNeedsOneSourceRule(t *testing.T) {
	w := newWorld("a", record.Pod, "")
	w.serve(slices.Repeat([]int{5}, 200)...)
	for i := range w.View.Balancers {
		w.View.Balancers[i].Record.VIP = addr(fmt.Sprint("198.18.5.", i+2))
	}
	route := w.plan().Routes[0]
	if got := fmt.Sprint(route.Sources, route.OnLink); got != "[198.18.5.0/24] [192.0.2.0/24 198.18.5.0/24]" {
		t.Errorf("the sources and on-link prefixes are %s", got)
	}
}

func TestSegmentsNameWhatShouldAnswer(t *testing.T) {
	w := newWorld("a", record.Pod, "")
	w.View.Nodes = w.View.Nodes[:3]
	delete(w.Peers, "c")
	w.serve(5)
	var got []string
	for _, s := range w.plan().Segments {
		got = append(got, fmt.Sprint(s.Link.Name, s.Gateways, s.Nodes))
	}
	if want := []string{"private[] map[b:10.0.0.2 c:10.0.0.3]", "public[198.18.5.1 192.0.2.254] map[b:192.0.2.2]"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
