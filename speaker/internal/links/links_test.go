package links

import (
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/keeplb/keeplb/internal/record"
	"github.com/keeplb/keeplb/speaker/internal/cluster"
)

func ethernet(name string, addresses ...string) Link {
	link := Link{Name: name, MAC: net.HardwareAddr{2, 0, 0, 0, 0, 1}}
	for _, text := range addresses {
		own := netip.MustParsePrefix(text)
		link.Addresses, link.OnLink = append(link.Addresses, own), append(link.OnLink, own.Masked())
	}
	return link
}

func TestChoose(t *testing.T) {
	set := Set{Default4: "public", Links: []Link{
		ethernet("private", "10.0.0.1/16"), ethernet("storage", "10.0.5.1/24"), ethernet("public", "192.0.2.1/24"),
		ethernet("six", "2001:db8::1/64", "fe80::1/64"), ethernet("eth+", "172.16.0.1/24"),
		{Name: "wg0", Addresses: []netip.Prefix{netip.MustParsePrefix("172.17.0.1/24")}},
	}}
	node := cluster.Node{
		Labels: map[string]string{"publicVLAN": "20", "privateVLAN": "30"}, Interfaces: map[string]string{"20": "storage", "30": "gone"},
		Addresses: []netip.Addr{netip.MustParseAddr("10.0.0.1")},
	}
	for name, test := range map[string]struct {
		vip           string
		network       record.Network
		want, refusal string
	}{
		"the annotation comes first":    {"192.0.2.10", record.Network{VLAN: "20", Interface: "private"}, "storage", ""},
		"then the subnet's interface":   {"192.0.2.10", record.Network{Interface: "private"}, "private", ""},
		"then an on-link route":         {"192.0.2.10", record.Network{Private: true}, "public", ""},
		"the longest of those":          {"10.0.5.10", record.Network{}, "storage", ""},
		"then the InternalIP's link":    {"203.0.113.10", record.Network{Private: true}, "private", ""},
		"then the default route":        {"203.0.113.10", record.Network{}, "public", ""},
		"IPv6 needs no IPv4 address":    {"2001:db8::10", record.Network{}, "six", ""},
		"another VLAN":                  {"192.0.2.10", record.Network{VLAN: "30"}, "", "label it publicVLAN=30"},
		"a wrong annotation":            {"192.0.2.10", record.Network{VLAN: "30", Private: true}, "", "keeplb.io/interface-30"},
		"a wrong interface":             {"192.0.2.10", record.Network{Interface: "eth9"}, "", `no interface "eth9"`},
		"no default route in a family":  {"2001:db8:1::10", record.Network{}, "", "nor a default route"},
		"a name that iptables misreads": {"172.16.0.10", record.Network{}, "", "plain name"},
		"a link without ARP":            {"192.0.2.10", record.Network{Interface: "wg0"}, "", "not an Ethernet"},
		"IPv4 on a link without it":     {"192.0.2.10", record.Network{Interface: "six"}, "", "no address for VRRP"},
	} {
		link, err := set.Choose(netip.MustParseAddr(test.vip), test.network, node)
		if link.Name != test.want || (err == nil) != (test.refusal == "") || (err != nil && !strings.Contains(err.Error(), test.refusal)) {
			t.Errorf("%s: got %q, %v; want %q, %q", name, link.Name, err, test.want, test.refusal)
		}
	}
}

func TestAdvertsPreferIPv4ThenLinkLocal(t *testing.T) {
	for want, link := range map[string]Link{
		"192.0.2.1":  ethernet("dual", "fe80::1/64", "192.0.2.1/24", "192.0.2.2/24"),
		"fe80::1":    ethernet("six", "fe80::1/64", "2001:db8::1/64"),
		"invalid IP": ethernet("global", "2001:db8::1/64"),
	} {
		if got := Source(link.Addresses); got.String() != want {
			t.Errorf("%s sends from %s, want %s", link.Name, got, want)
		}
	}
}
