package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// Logs returns the paths of the logs of the control plane, the nodes' daemons and all containers. Down removes them.
func (l *Lab) Logs() []string {
	return slices.Concat(glob(l.file("*.log")), glob(l.file("n?", "*.log")), glob(l.file("n?/var/log/pods/*/*/*.log")))
}

// Dump copies the logs into dir, with the cluster's objects and each host's network state. A host that is off, or
// a frozen API server, shows as an error in its file.
func (l *Lab) Dump(ctx context.Context, dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	var errs []error
	save := func(name string, data []byte) {
		errs = append(errs, os.WriteFile(filepath.Join(dir, name), data, 0o644))
	}
	flatten := strings.NewReplacer(l.dir+"/", "", "var/log/pods/", "", "/", "_")
	for _, path := range l.Logs() {
		if data, err := os.ReadFile(path); err == nil { // A pod's log goes with the pod.
			save(flatten.Replace(path), data)
		}
	}
	save("cluster.txt", l.ControlPlane.transcript(ctx,
		"kubectl get nodes,pods,deployments,daemonsets,services,endpointslices --all-namespaces --output=wide",
		"kubectl get events --all-namespaces --sort-by=.lastTimestamp",
		"kubectl get services --all-namespaces --output=yaml"))
	for _, h := range l.hosts() {
		save(h.Name+".txt", h.transcript(ctx,
			"ip address", "ip rule", "ip -6 rule", "ip route show table all", "ip neighbor",
			"iptables-save --counters", "ip6tables-save --counters", "nft list ruleset", "ipset list", "conntrack --dump"))
	}
	return errors.Join(errs...)
}

func (h Host) transcript(ctx context.Context, commands ...string) []byte {
	var text []byte
	for _, command := range commands {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		out, err := h.Run(ctx, strings.Fields(command)...)
		cancel()
		text = fmt.Appendf(text, "$ %s\n%s\n", command, out)
		if err != nil {
			text = fmt.Appendln(text, err)
		}
	}
	return text
}

// logTails quotes a daemon's logs in an error, since a failed Up removes them.
func (l *Lab) logTails(daemon string) string {
	var text []byte
	for _, path := range append(glob(l.file(daemon+".log")), glob(l.file(daemon, "*.log"))...) {
		if data, err := os.ReadFile(path); err == nil {
			lines := strings.Split(strings.TrimSpace(string(data)), "\n")
			text = fmt.Appendf(text, "\n--- %s\n%s", path, strings.Join(lines[max(0, len(lines)-10):], "\n"))
		}
	}
	return string(text)
}
