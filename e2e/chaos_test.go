//go:build e2e

package e2e

import (
	"context"
	"testing"

	"github.com/keeplb/keeplb/e2e/chaos"
)

// `make soak` runs for longer, with every fault and a new seed.
func TestChaos(t *testing.T) {
	// The run has its own namespace, and removes it before a fixture would save the cluster's state.
	f := &fixture{Rig: shared, t: t, ctx: context.Background()}
	f.must(chaos.Run(f.ctx, shared, chaos.Options{Seed: 1, Steps: 7, Pace: chaos.Quick, Logf: t.Logf, OnFailure: f.dump}))
}
