package chaos

import (
	"errors"
	"net/netip"
	"slices"
	"testing"
)

func addresses(texts ...string) (all []netip.Addr) {
	for _, text := range texts {
		all = append(all, netip.MustParseAddr(text))
	}
	return all
}

// A run that passes says little unless its checks can fail.
func TestObserveCatchesWrongAddresses(t *testing.T) {
	first := &service{name: "first", group: &group{families: singleStack}}
	sharer := &service{name: "sharer", group: first.group}
	dual := &service{name: "dual", group: &group{families: dualStack}}
	m := &model{services: []*service{first, sharer, dual}}
	for _, step := range []struct {
		s    *service
		vips []string
		want string
	}{
		{first, nil, "wait"},
		{first, []string{"198.18.33.1"}, "violation"},
		{first, []string{"198.18.42.1"}, "ok"},
		{first, []string{"198.18.42.2"}, "violation"},
		{first, nil, "violation"},
		{sharer, nil, "wait"},
		{sharer, []string{"198.18.42.2"}, "violation"},
		{sharer, []string{"198.18.42.1"}, "ok"},
		{dual, []string{"198.18.42.2"}, "wait"},
		{dual, []string{"198.18.42.1", "2001:db8:32::4201"}, "violation"},
		{dual, []string{"198.18.42.2", "2001:db8:32::4201"}, "ok"},
		{dual, []string{"198.18.42.2"}, "violation"},
	} {
		got, err := "ok", m.observe(step.s, addresses(step.vips...))
		if errors.As(err, new(violation)) {
			got = "violation"
		} else if err != nil {
			got = "wait"
		}
		if got != step.want {
			t.Errorf("%s with %v: got %s (%v), want %s", step.s.name, step.vips, got, err, step.want)
		}
	}
}

func TestMentioned(t *testing.T) {
	got := mentioned(`-d 198.18.42.0/25 -d 198.18.42.1/32 -d 198.18.33.1/32 --comment "a/b 198.18.42.2" 2001:db8:32::4201/128` + "\n")
	if want := addresses("198.18.42.1", "198.18.42.2", "2001:db8:32::4201"); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
