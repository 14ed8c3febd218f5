package lab

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"
)

// ProxyMode is kube-proxy's mode.
type ProxyMode string

const (
	ProxyIPTables ProxyMode = "iptables"
	ProxyNFTables ProxyMode = "nftables"
)

// Backend is the kernel interface behind a node's iptables command.
type Backend string

const (
	BackendNFT    Backend = "nft"
	BackendLegacy Backend = "legacy"
)

// NodeOptions last for one boot of a node. An empty field takes the lab's default.
type NodeOptions struct {
	ProxyMode        ProxyMode
	IPTables         Backend
	PrivateInterface string
	PublicInterface  string
}

var (
	defaultNodeOptions = NodeOptions{ProxyIPTables, BackendNFT, "eth0", "eth1"}
	validInterface     = regexp.MustCompile(`^[\w.-]{1,15}$`)
)

func (o NodeOptions) or(fallback NodeOptions) NodeOptions {
	return NodeOptions{
		ProxyMode:        cmp.Or(o.ProxyMode, fallback.ProxyMode),
		IPTables:         cmp.Or(o.IPTables, fallback.IPTables),
		PrivateInterface: cmp.Or(o.PrivateInterface, fallback.PrivateInterface),
		PublicInterface:  cmp.Or(o.PublicInterface, fallback.PublicInterface),
	}
}

func (o NodeOptions) validate() error {
	switch {
	case o.ProxyMode != ProxyIPTables && o.ProxyMode != ProxyNFTables:
		return fmt.Errorf("proxy mode %q: use %s or %s", o.ProxyMode, ProxyIPTables, ProxyNFTables)
	case o.IPTables != BackendNFT && o.IPTables != BackendLegacy:
		return fmt.Errorf("iptables backend %q: use %s or %s", o.IPTables, BackendNFT, BackendLegacy)
	case !validInterface.MatchString(o.PrivateInterface) || !validInterface.MatchString(o.PublicInterface) ||
		o.PrivateInterface == o.PublicInterface:
		return fmt.Errorf("interfaces %q and %q: use two different names of up to 15 characters", o.PrivateInterface, o.PublicInterface)
	}
	return nil
}

// Node is a Kubernetes node. Besides its network it has its own processes, /run, /var/lib and /var/log.
// A Node stays valid across power cycles.
type Node struct {
	Host
	index int
}

// IP is the node's IPv4 address on a link. The private one is its InternalIP.
func (n Node) IP(link Link) netip.Addr { return ipv4(link, n.number()) }

// IP6 is the node's IPv6 address on a link.
func (n Node) IP6(link Link) netip.Addr { return ipv6(link, n.number()) }

// MAC is the node's hardware address on a link.
func (n Node) MAC(link Link) net.HardwareAddr { return mac(link, n.number()) }

// Options returns what the node last booted with, defaults filled in.
func (n Node) Options() (NodeOptions, error) {
	var opts NodeOptions
	err := readJSON(n.file("options.json"), &opts)
	return opts, err
}

// IsOn reports whether the node has power.
func (n Node) IsOn() bool {
	_, err := n.lab.process(n.Name)
	return err == nil
}

// Exec is Run, but sees the node's own files and processes too: pids in its output are the node's.
func (n Node) Exec(ctx context.Context, argv ...string) (string, error) {
	cmd, err := n.ExecCommand(ctx, argv...)
	if err != nil {
		return "", err
	}
	return n.output(cmd, argv)
}

// ExecCommand prepares what Exec runs.
func (n Node) ExecCommand(ctx context.Context, argv ...string) (*exec.Cmd, error) {
	pid1, err := n.lab.process(n.Name)
	if err != nil {
		return nil, fmt.Errorf("%s is off: %w", n, err)
	}
	cmd := n.nsenter(ctx, []string{"--target", strconv.Itoa(pid1.PID), "--mount", "--pid", "--net", "--uts", "--ipc"}, argv)
	// nsenter forks to enter a pid namespace, so killing it alone would leave the program running.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	return cmd, nil
}

func (n Node) number() int { return nodeNumberBase + n.index }

func (n Node) podCIDRs() []string {
	return []string{fmt.Sprintf("198.19.%d.0/24", n.index), fmt.Sprintf("2001:db8:19:%d::/64", n.index)}
}

func (n Node) file(name string) string { return n.lab.file(n.Name, name) }

// PodHost returns the network of a running pod. It asks the nodes, so it works while the API server is frozen.
func (l *Lab) PodHost(namespace, name string) (Host, error) {
	for _, n := range l.Nodes() {
		pid1, err := l.process(n.Name)
		if err != nil {
			continue
		}
		root := fmt.Sprintf("/proc/%d/root", pid1.PID)
		for _, task := range glob(root + "/run/containerd/io.containerd.runtime.v2.task/k8s.io/*") {
			if pid, ok := sandboxPID(task, namespace, name); ok {
				netns := filepath.Join(root, "proc", pid, "ns/net")
				if _, err := os.Stat(netns); err == nil {
					return Host{Name: namespace + "/" + name, lab: l, netns: netns}, nil
				}
			}
		}
	}
	return Host{}, fmt.Errorf("pod %s/%s runs on no node", namespace, name)
}

// sandboxPID treats an unreadable task as another pod's, since tasks come and go during the search.
func sandboxPID(task, namespace, name string) (pid string, ok bool) {
	var config struct{ Annotations map[string]string }
	if readJSON(filepath.Join(task, "config.json"), &config) != nil ||
		config.Annotations["io.kubernetes.cri.container-type"] != "sandbox" ||
		config.Annotations["io.kubernetes.cri.sandbox-namespace"] != namespace ||
		config.Annotations["io.kubernetes.cri.sandbox-name"] != name {
		return "", false
	}
	data, err := os.ReadFile(filepath.Join(task, "init.pid"))
	return string(data), err == nil
}
