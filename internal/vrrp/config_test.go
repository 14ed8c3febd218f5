package vrrp

import (
	"flag"
	"net/netip"
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/keeplb/keeplb/internal/election"
)

var update = flag.Bool("update", false, "rewrite the golden files")

func venueOn(source string, peers ...string) election.Venue {
	venue := election.Venue{Identity: election.Identity{Group: 3, VRID: 7}, Interface: "bond0.20", Source: netip.MustParseAddr(source)}
	for _, peer := range peers {
		venue.Peers = append(venue.Peers, netip.MustParseAddr(peer))
	}
	return venue
}

func TestConfiguration(t *testing.T) {
	for name, venue := range map[string]election.Venue{
		"multicast":      venueOn("192.0.2.1"),
		"multicast-ipv6": venueOn("fe80::1%bond0.20"),
		"unicast":        venueOn("192.0.2.1", "192.0.2.2", "192.0.2.3"),
	} {
		got, err := render(venue, "/run/vrrp")
		path := "testdata/" + name + ".conf"
		if err == nil && *update {
			err = os.WriteFile(path, []byte(got), 0o644)
		}
		want, _ := os.ReadFile(path)
		if diff := cmp.Diff(string(want), got); err != nil || diff != "" {
			t.Errorf("%s: %v (-want +got):\n%s", path, err, diff)
		}
	}
}

func TestConfigurationRefusesABadVenue(t *testing.T) {
	for name, spoil := range map[string]func(*election.Venue){
		"syntax in the name": func(v *election.Venue) { v.Interface = "eth0}" },
		"a second line":      func(v *election.Venue) { v.Interface = "eth0\n" },
		"no VRID":            func(v *election.Venue) { v.Identity.VRID = 0 },
		"no source":          func(v *election.Venue) { v.Source = netip.Addr{} },
	} {
		venue := venueOn("192.0.2.1")
		spoil(&venue)
		if conf, err := render(venue, "/run/vrrp"); err == nil {
			t.Errorf("%s was rendered:\n%s", name, conf)
		}
	}
}
