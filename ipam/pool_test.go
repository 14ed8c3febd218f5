package ipam

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
)

var ip = netip.MustParseAddr

// ranges reads addresses, a-b ranges and CIDRs.
func ranges(text string) []Range {
	var all []Range
	for _, word := range strings.Fields(text) {
		switch first, last, isRange := strings.Cut(word, "-"); {
		case isRange:
			all = append(all, Range{ip(first), ip(last)})
		case strings.Contains(word, "/"):
			all = append(all, Hosts(netip.MustParsePrefix(word)))
		default:
			all = append(all, Range{ip(word), ip(word)})
		}
	}
	return all
}

func cidr(text string) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix(text)} }

func poolOf(subnets ...Subnet) *Pool {
	p, _ := NewPool(subnets, nil)
	return p
}

func TestHosts(t *testing.T) {
	for prefix, want := range map[string]string{
		"10.0.0.0/29":    "10.0.0.1-10.0.0.6",
		"10.0.0.0/31":    "10.0.0.0-10.0.0.1",
		"10.0.0.7/32":    "10.0.0.7",
		"2001:db8::/126": "2001:db8::1-2001:db8::3",
		"2001:db8::/127": "2001:db8::-2001:db8::1",
	} {
		if got := Hosts(netip.MustParsePrefix(prefix)).String(); got != want {
			t.Errorf("Hosts(%s) = %s, want %s", prefix, got, want)
		}
	}
}

func TestWhatAPoolLeavesOut(t *testing.T) {
	for name, c := range map[string]struct {
		subnets        []Subnet
		want, overlaps string
	}{
		"the segment's own addresses": {
			subnets: []Subnet{{Addresses: ranges("10.0.0.0-10.0.0.7"), CIDRs: cidr("10.0.0.0/29")}},
			want:    "[[10.0.0.2-10.0.0.6]]",
		},
		"the named gateway, not the first host": {
			subnets: []Subnet{{Addresses: ranges("10.0.0.0/29"), CIDRs: cidr("10.0.0.0/29"), Gateways: []netip.Addr{ip("10.0.0.4")}}},
			want:    "[[10.0.0.1-10.0.0.3 10.0.0.5-10.0.0.6]]",
		},
		"the gateway of another, empty subnet": {
			subnets: []Subnet{{Addresses: ranges("10.0.0.1-10.0.0.2")}, {Gateways: []netip.Addr{ip("10.0.0.1")}}},
			want:    "[[10.0.0.2]]",
		},
		"special addresses": {
			subnets: []Subnet{{Addresses: ranges("0.0.0.0-255.255.255.255")}, {Addresses: ranges("::-::1 ::ffff:10.0.0.1 fe80::1 ff00::/8")}},
			want:    "[[1.0.0.0-126.255.255.255 128.0.0.0-169.253.255.255 169.255.0.0-223.255.255.255 240.0.0.0-255.255.255.254]]",
		},
		"invalid ranges": {
			subnets: []Subnet{{Addresses: append(ranges("10.0.0.2-10.0.0.1 10.0.0.1-2001:db8::1 2001:db8::1%eth0"), Range{})}},
			want:    "[]",
		},
		"what an earlier subnet lists": {
			subnets: []Subnet{
				{Addresses: ranges("10.0.0.3-10.0.0.5")},
				{Addresses: ranges("10.0.0.1-10.0.0.9")},
				{Addresses: ranges("10.0.0.4"), Reserved: true, DualListed: true},
			},
			want:     "[[10.0.0.3-10.0.0.5] [10.0.0.1-10.0.0.2 10.0.0.6-10.0.0.9]]",
			overlaps: "{1 0 10.0.0.3-10.0.0.5} {2 0 10.0.0.4}",
		},
		"a third listing of a dual-listed address": {
			subnets: []Subnet{
				{Addresses: ranges("10.0.0.1"), DualListed: true},
				{Addresses: ranges("10.0.0.1"), DualListed: true, Reserved: true},
				{Addresses: ranges("10.0.0.1"), DualListed: true, Reserved: true},
			},
			want:     "[[10.0.0.1] [10.0.0.1]]",
			overlaps: "{2 0 10.0.0.1}",
		},
	} {
		p, overlaps := NewPool(c.subnets, nil)
		var got [][]Range
		for _, s := range p.Subnets() {
			got = append(got, s.Addresses)
		}
		if fmt.Sprint(got) != c.want || fmt.Sprint(overlaps) != "["+c.overlaps+"]" {
			t.Errorf("%s: got %v with overlaps %v, want %s with %s", name, got, overlaps, c.want, c.overlaps)
		}
	}
}

func TestSegmentIsPerFamily(t *testing.T) {
	s := Subnet{CIDRs: slices.Concat(cidr("10.0.0.0/24"), cidr("2001:db8::/64")), Gateways: []netip.Addr{ip("fe80::1")}}
	for addr, want := range map[string]string{
		"10.0.0.9":    "10.0.0.0/24 10.0.0.1",
		"2001:db8::9": "2001:db8::/64 fe80::1",
		"10.9.9.9":    "invalid Prefix invalid IP",
	} {
		if got := fmt.Sprint(s.Segment(ip(addr))); got != want {
			t.Errorf("Segment(%s) = %s, want %s", addr, got, want)
		}
	}
}

func TestDualListedAddressIsGivenOnce(t *testing.T) {
	a := NewAllocator(poolOf(
		Subnet{Name: "ordinary", Addresses: ranges("10.0.0.1"), DualListed: true},
		Subnet{Name: "reserved", Addresses: ranges("10.0.0.1-10.0.0.2"), DualListed: true, Reserved: true},
	))
	find := func(addr string, reserved bool) string { return a.Pool().Find(ip(addr), reserved).Name }
	if got := fmt.Sprint([]string{find("10.0.0.1", false), find("10.0.0.1", true), find("10.0.0.2", false)}); got != "[ordinary reserved reserved]" {
		t.Errorf("found %s", got)
	}
	take(t, a, Request{}, "10.0.0.1")
	take(t, a, Request{Reserved: true}, "10.0.0.2")
}

func TestHugeSubnetsAreCountedExactlyAndCostNoMore(t *testing.T) {
	var a *Allocator
	cost := func(text string) float64 {
		addresses := ranges(text)
		return testing.AllocsPerRun(10, func() {
			a = NewAllocator(poolOf(Subnet{Addresses: addresses}))
			a.Hold(ip("10.0.0.3"), "node")
			a.Hold(ip("2001:db8::3"), "node")
		})
	}
	if small, huge := cost("10.0.0.0/29 2001:db8::/125"), cost("10.0.0.0/8 2001:db8::/64"); huge > small {
		t.Errorf("%v allocations for a /8 and a /64, against %v for a /29 and a /125", huge, small)
	}
	// 2^24 - 2 and 2^64 - 1, less the two.
	if got, want := fmt.Sprint(a.Count(a.Pool().Subnets()[0])), "18446744073726328827 2"; got != want {
		t.Errorf("free and used are %s, want %s", got, want)
	}
}
