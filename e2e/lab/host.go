package lab

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Host is a network namespace: a machine of the lab, or a pod. It shares this machine's files and programs.
type Host struct {
	Name string

	lab    *Lab
	netns  string
	source netip.Addr
}

func (l *Lab) host(name string) Host {
	return Host{Name: name, lab: l, netns: l.file(name + ".netns")}
}

func (h Host) String() string { return h.Name }

// Command prepares a program to run in the host's network. Its PATH has the lab's kubectl and, on a node, that
// node's iptables; KUBECONFIG is set.
func (h Host) Command(ctx context.Context, argv ...string) *exec.Cmd {
	return h.nsenter(ctx, []string{"--net=" + h.netns}, argv)
}

// Run runs a program in the host's network and returns its standard output. The error quotes its standard error.
func (h Host) Run(ctx context.Context, argv ...string) (string, error) {
	return h.output(h.Command(ctx, argv...), argv)
}

func (h Host) nsenter(ctx context.Context, flags, argv []string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "nsenter", slices.Concat(flags, []string{"--"}, argv)...)
	// This machine's HTTP proxy cannot be reached from the lab.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return name == "PATH" || name == "KUBECONFIG" || strings.HasSuffix(strings.ToLower(name), "_proxy")
	})
	cmd.Env = append(cmd.Env,
		"PATH="+h.lab.file(h.Name, "bin")+":"+h.lab.spec.Path,
		"KUBECONFIG="+h.lab.Kubeconfig(),
		"KUBECACHEDIR="+h.lab.file("kubectl-cache"))
	cmd.WaitDelay = time.Second
	return cmd
}

func (h Host) output(cmd *exec.Cmd, argv []string) (string, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %s: %w: %s", h, strings.Join(argv, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(out), err
}

// Do calls f on a thread in the host's network. Sockets that f opens stay there, and can be used from anywhere
// afterwards. Goroutines that f starts are NOT in that network.
func (h Host) Do(f func() error) error {
	leave, err := h.enter()
	if err != nil {
		return err
	}
	defer leave()
	return f()
}

// From returns the host with a fixed source address for DialContext.
func (h Host) From(source netip.Addr) Host {
	h.source = source
	return h
}

// DialContext opens a TCP or UDP connection from the host. The address is literal, as the lab has no DNS.
func (h Host) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	// With a name, the dialer would open sockets on other threads, outside the namespace.
	if _, err := netip.ParseAddrPort(address); err != nil {
		return nil, fmt.Errorf("dial %q from %s: %w", address, h, err)
	}
	var dialer net.Dialer
	if local := netip.AddrPortFrom(h.source, 0); h.source.IsValid() {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(local)
		if strings.HasPrefix(network, "udp") {
			dialer.LocalAddr = net.UDPAddrFromAddrPort(local)
		}
	}
	leave, err := h.enter()
	if err != nil {
		return nil, err
	}
	inside := true
	defer func() {
		if inside {
			leave()
		}
	}()
	twin := -1 // keeps the socket once the dialer has closed its own descriptor
	// Only the socket's creation needs the namespace. Leaving then spares a thread for each unanswered SYN.
	dialer.Control = func(_, _ string, raw syscall.RawConn) error {
		if !inside {
			// The dialer retries on a new socket when it finds no free port; that socket is not in the lab.
			return syscall.EADDRNOTAVAIL
		}
		inside = false
		leave()
		return raw.Control(func(fd uintptr) { twin, _ = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	}
	conn, err := dialer.DialContext(ctx, network, address)
	// The dialer's error lacks the source port, by which a failure is found in conntrack.
	if failure, ok := errors.AsType[*net.OpError](err); ok {
		failure.Source = localAddress(twin)
	}
	_ = unix.Close(twin)
	return conn, err
}

func localAddress(socket int) net.Addr {
	switch name, _ := unix.Getsockname(socket); name := name.(type) {
	case *unix.SockaddrInet4:
		return &net.TCPAddr{IP: name.Addr[:], Port: name.Port}
	case *unix.SockaddrInet6:
		return &net.TCPAddr{IP: name.Addr[:], Port: name.Port}
	}
	return nil
}

// enter moves the calling goroutine into the host's network until it calls leave.
func (h Host) enter() (leave func(), err error) {
	target, err := os.Open(h.netns)
	if err != nil {
		return nil, fmt.Errorf("%s is off: %w", h, err)
	}
	defer target.Close()
	return switchNetns(func() error {
		return os.NewSyscallError("setns "+h.Name, unix.Setns(int(target.Fd()), unix.CLONE_NEWNET))
	})
}

const threadNetns = "/proc/thread-self/ns/net"

func switchNetns(move func() error) (leave func(), err error) {
	runtime.LockOSThread()
	home, err := os.Open(threadNetns)
	if err != nil {
		runtime.UnlockOSThread()
		return nil, err
	}
	leave = func() {
		defer home.Close()
		if err := unix.Setns(int(home.Fd()), unix.CLONE_NEWNET); err != nil {
			// Going on would run the caller's later code in the wrong network.
			panic(fmt.Sprintf("lab: cannot leave a network namespace: %v", err))
		}
		runtime.UnlockOSThread()
	}
	if err := move(); err != nil {
		leave()
		return nil, err
	}
	return leave, nil
}

// createNetns pins a new namespace in the lab's folder. `ip netns add` would leave /run/netns mounted for good.
func createNetns(path string) error {
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		return err
	}
	leave, err := switchNetns(func() error { return os.NewSyscallError("unshare", unix.Unshare(unix.CLONE_NEWNET)) })
	if err != nil {
		return err
	}
	defer leave()
	return os.NewSyscallError("mount "+path, unix.Mount(threadNetns, path, "", unix.MS_BIND, ""))
}

// removeNetns also frees the copies of the mount that nodes inherited: unlinking the file detaches them.
func removeNetns(path string) error {
	err := unix.Unmount(path, unix.MNT_DETACH)
	if err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("unmount %s: %w", path, err)
	}
	return os.RemoveAll(path)
}
