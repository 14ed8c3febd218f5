package ipam

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/keeplb/keeplb/internal/growthtest"
)

func take(t *testing.T, a *Allocator, r Request, want string) {
	t.Helper()
	addr, _, err := a.Pick(r, nil)
	if err != nil || addr != ip(want) {
		t.Fatalf("got %v, %v; want %s", addr, err, want)
	}
	a.Hold(addr, "service")
}

func refusal(t *testing.T, a *Allocator, r Request) *Error {
	t.Helper()
	addr, s, err := a.Pick(r, func(s *Subnet) bool { return s.VLAN != "empty" })
	var e *Error
	if !errors.As(err, &e) || addr.IsValid() || s != nil {
		t.Fatalf("%+v got %v, %v; want a refusal", r, addr, err)
	}
	return e
}

func TestFreedAddressesGoLastUnlessPreferred(t *testing.T) {
	a := NewAllocator(poolOf(Subnet{Addresses: ranges("10.0.0.1-10.0.0.3")}, Subnet{Addresses: ranges("9.0.0.1")}))
	for _, want := range []string{"10.0.0.1", "10.0.0.2", "10.0.0.3"} {
		take(t, a, Request{}, want)
	}
	for _, addr := range []string{"10.0.0.2", "10.0.0.1", "10.0.0.3"} {
		a.Release(ip(addr), "service")
	}
	take(t, a, Request{Preferred: ip("10.0.0.3")}, "10.0.0.3")
	take(t, a, Request{Preferred: ip("10.0.0.3")}, "9.0.0.1")
	take(t, a, Request{}, "10.0.0.2")
	take(t, a, Request{}, "10.0.0.1")
}

func TestOnlyRecentlyFreedAddressesAreRemembered(t *testing.T) {
	a := NewAllocator(poolOf(Subnet{Addresses: ranges("10.0.0.0/8")}))
	for range maxFreed + 1 {
		addr, _, _ := a.Pick(Request{}, nil)
		a.Hold(addr, "service")
		a.Release(addr, "service")
	}
	take(t, a, Request{}, "10.0.0.1")
	take(t, a, Request{}, "10.0.64.2")
}

func TestRefusals(t *testing.T) {
	p, _ := NewPool([]Subnet{
		{Name: "a", ID: "11", Addresses: ranges("10.0.0.8-10.0.0.11"), Type: Public, VLAN: "1", Zone: "z1"},
		{Name: "full", Addresses: ranges("10.0.1.1"), Type: Public, VLAN: "2", Zone: "z2"},
		{Name: "lonely", Addresses: ranges("10.0.2.1"), Type: Private, VLAN: "empty"},
		{Name: "shop", Addresses: ranges("10.0.3.1"), VLAN: "3", Namespaces: []string{"shop"}, OnRequest: true},
		{Name: "alb", Addresses: ranges("10.0.4.1"), Type: Public, Reserved: true},
	}, []VLANError{{VLAN: "2", Zone: "z2", Type: Public}, {VLAN: "9", Zone: "z9", Type: Private}})
	a := NewAllocator(p)
	a.Hold(ip("10.0.0.8"), "node n1")
	a.Hold(ip("10.0.1.1"), "service")

	for _, c := range []struct {
		request    Request
		cause, why Cause
		vlanErrors int
		text       string
	}{
		{Request{Subnet: "b", Zone: "z9"}, UnknownSubnet, "", 1, `no subnet has the name or id "b"`},
		{Request{Subnet: "alb", Type: Private}, WrongReservation, "", 1, `every subnet named "alb" is reserved for ingress controllers`},
		{Request{Subnet: "11", Reserved: true}, WrongReservation, "", 2, `there is no reserved subnet named "11"`},
		{Request{Reserved: true, Type: Private, Zone: "x"}, WrongType, "", 0, "there is no reserved private subnet"},
		{Request{Type: Public, Zone: "z9", VLAN: "9"}, WrongZone, "", 0, `no public subnet is in zone "z9"`},
		{Request{Zone: "z1", VLAN: "2"}, WrongVLAN, "", 0, `no subnet in zone "z1" is on VLAN "2"`},
		{Request{Family: IPv6, VLAN: "2"}, WrongFamily, "", 1, `no subnet on VLAN "2" has IPv6 addresses`},
		{Request{Subnet: "shop", Namespace: "x"}, WrongNamespace, "", 2, `no subnet named "shop" is open to namespace "x"`},
		{Request{VLAN: "3", Namespace: "shop"}, OnRequestOnly, "", 0, `every matching subnet on VLAN "3" has autoAssign: false, and must be asked for by name or address`},
		{Request{Type: Private}, NoNodes, "", 0, "no node can serve a matching private subnet"},
		{Request{VLAN: "2"}, Exhausted, "", 0, `no matching subnet on VLAN "2" has a free IPv4 address`},
		{Request{VLAN: "2", Address: ip("10.0.1.1")}, Exhausted, Held, 1, `address 10.0.1.1 is in use, and no matching subnet on VLAN "2" has a free IPv4 address`},
		{Request{Address: ip("1.1.1.1")}, Unavailable, NotInPool, 0, "address 1.1.1.1 is not one that a subnet offers"},
		{Request{Address: ip("10.0.0.8")}, Unavailable, Held, 0, "address 10.0.0.8 is in use"},
		{Request{Address: ip("10.0.2.1")}, Unavailable, NoNodes, 0, "address 10.0.2.1 is in a subnet that no node can serve"},
		{Request{Address: ip("10.0.2.1"), Type: Public}, Unavailable, WrongType, 0, "address 10.0.2.1 is not public"},
		{Request{Address: ip("10.0.4.1")}, Unavailable, WrongReservation, 0, "address 10.0.4.1 is reserved for ingress controllers"},
		{Request{Address: ip("10.0.3.1"), Namespace: "x"}, Unavailable, WrongNamespace, 0, `address 10.0.3.1 is in a subnet that is closed to namespace "x"`},
	} {
		e := refusal(t, a, c.request)
		if e.Cause != c.cause || e.Why != c.why || len(e.VLANErrors) != c.vlanErrors || e.Error() != c.text {
			t.Errorf("got %s, %s, %d VLAN errors: %s\nwant %s, %s, %d: %s", e.Cause, e.Why, len(e.VLANErrors), e, c.cause, c.why, c.vlanErrors, c.text)
		}
	}

	e := refusal(t, a, Request{Address: ip("10.0.0.8")})
	if got, want := fmt.Sprint(e.Holder, e.Free, e.MoreFree), "node n1[10.0.0.10 10.0.0.11 10.0.0.9] 0"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if e := refusal(t, NewAllocator(nil), Request{}); e.Cause != NoSubnets {
		t.Errorf("an empty pool gives %s", e.Cause)
	}
}

func TestFreeListIsBounded(t *testing.T) {
	a := NewAllocator(poolOf(Subnet{Addresses: ranges("2001:db8::/64")}))
	e := refusal(t, a, Request{Family: IPv6, Address: ip("2001:db8:1::1")})
	if len(e.Free) != 64 || !slices.IsSorted(e.Free) || e.MoreFree.String() != "18446744073709551551" {
		t.Errorf("got %v and %v more", e.Free, e.MoreFree)
	}
}

// BenchmarkAllocate reports the time per Service, which should not grow with their number.
func BenchmarkAllocate(b *testing.B) {
	b.Run("one-8", func(b *testing.B) {
		allocate(b, func(int) *Pool { return poolOf(Subnet{Addresses: ranges("10.0.0.0/8")}) })
	})
	b.Run("many-29s", func(b *testing.B) {
		allocate(b, func(services int) *Pool {
			var portable []Subnet
			for i := range services / 5 {
				prefix := netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(i >> 8), byte(i), 0}), 29)
				portable = append(portable, Subnet{Addresses: []Range{Hosts(prefix)}, CIDRs: []netip.Prefix{prefix}})
			}
			return poolOf(portable...)
		})
	})
}

func allocate(b *testing.B, poolFor func(services int) *Pool) {
	growthtest.Measure(b, func(services int) func() {
		p := poolFor(services)
		return func() {
			a := NewAllocator(p)
			for range services {
				addr, _, err := a.Pick(Request{}, nil)
				if err != nil {
					b.Fatal(err)
				}
				a.Hold(addr, "service")
			}
		}
	})
}
