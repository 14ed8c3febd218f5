package cluster

import "testing"

func TestAnAddressThatIPTablesWouldRespellIsNoEndpoint(t *testing.T) {
	for text, want := range map[string]bool{"::192.0.2.1": false, "::ffff:192.0.2.1": true, "2001:db8::c000:201": true} {
		if _, ok := parseAddr(text); ok != want {
			t.Errorf("%s is accepted: %t", text, ok)
		}
	}
}
