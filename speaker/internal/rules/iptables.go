package rules

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"time"

	"github.com/keeplb/keeplb/speaker/internal/plan"
)

// Backend is the kernel interface behind iptables.
type Backend string

// The backends.
const (
	NFT    Backend = "nft"
	Legacy Backend = "legacy"
)

// Other returns the backend that b is not.
func (b Backend) Other() Backend {
	if b == NFT {
		return Legacy
	}
	return NFT
}

const commandTimeout = time.Minute

// IPTables is the Kernel of one family and backend.
type IPTables struct {
	Family  Family
	Backend Backend
}

func (t IPTables) command(ctx context.Context, suffix string, args ...string) *exec.Cmd {
	return exec.CommandContext(ctx, fmt.Sprintf("%s-%s-%s", t.Family, t.Backend, suffix), args...)
}

// Save implements Kernel. It streams, as kube-proxy's rules can run to many megabytes.
func (t IPTables) Save(ctx context.Context) (Dump, error) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	cmd := t.command(ctx, "save", "--counters")
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return Dump{}, err
	}
	dump, err := parseDump(out)
	if err != nil {
		cancel()
	}
	if err := errors.Join(err, cmd.Wait()); err != nil {
		return Dump{}, fmt.Errorf("%s: %w: %.500s", cmd.Args[0], err, bytes.TrimSpace(stderr.Bytes()))
	}
	return dump, nil
}

// Restore implements Kernel.
func (t IPTables) Restore(ctx context.Context, script string) error {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	cmd := t.command(ctx, "restore", "--noflush", "--counters", "--wait", "10")
	cmd.Stdin = strings.NewReader(script)
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %.500s", cmd.Args[0], err, strings.Join(strings.Fields(string(out)), " "))
	}
	return nil
}

// DetectBackend returns the backend in which the kubelet has left its hint, or else nft.
func DetectBackend(ctx context.Context) Backend {
	for _, backend := range []Backend{NFT, Legacy} {
		for _, family := range []Family{IPv4, IPv6} {
			var args []string
			if backend == NFT {
				args = []string{"-t", "mangle"} // in legacy, naming a table would create it
			}
			out, _ := IPTables{family, backend}.command(ctx, "save", args...).Output()
			if bytes.Contains(out, []byte(":KUBE-IPTABLES-HINT")) || bytes.Contains(out, []byte(":KUBE-KUBELET-CANARY")) {
				return backend
			}
		}
	}
	return NFT
}

// MissingFeatures tries each optional extension in a chain that no packet reaches.
func MissingFeatures(ctx context.Context, kernel Kernel) map[plan.Feature]bool {
	trials := map[plan.Feature][]string{
		plan.Relaying:  {"-m ttl --ttl-gt 1 -m limit --limit 1/sec -j TTL --ttl-set 1", "-j TEE --gateway 192.0.2.1"},
		plan.Hashing:   {"-j HMARK --hmark-src-prefix 32 --hmark-rnd 1 --hmark-mod 2"},
		plan.Affinity:  {"-m recent --set --name KEEPLB-TRIAL"},
		plan.Bandwidth: {"-m hashlimit --hashlimit-above 1mb/s --hashlimit-name klbtrial"},
	}
	const declare = ":" + prefix + "TRIAL - [0:0]"
	try := func(rules ...string) bool {
		lines := []string{declare}
		for _, rule := range rules {
			lines = append(lines, "-A "+prefix+"TRIAL "+rule)
		}
		return kernel.Restore(ctx, join(map[Table][]string{Mangle: lines})) == nil
	}
	missing := map[plan.Feature]bool{}
	if !try() {
		return missing // iptables itself fails, which applying the rules will report
	}
	for feature, rules := range trials {
		if !try(rules...) {
			missing[feature] = true
		}
	}
	// If this fails, the first Apply removes the chain.
	_ = kernel.Restore(ctx, join(map[Table][]string{Mangle: {declare, "-X " + prefix + "TRIAL"}}))
	return missing
}
