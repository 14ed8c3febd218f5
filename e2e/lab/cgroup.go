package lab

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// cgroups is the folder where cgroups are mounted: one tree with v2, a tree per controller with v1.
// Each node's pods get a cgroup of their own, or the kubelets would remove each other's.
type cgroups string

const (
	hostCgroups cgroups = "/sys/fs/cgroup"
	// delegatedFile lists the v2 controllers that the lab switched on at the root.
	delegatedFile = "delegated.json"
)

func (l *Lab) cgroup(node int) string { return fmt.Sprintf("keeplb-%s-n%d", l.name, node) }

func (c cgroups) file(name string) string { return filepath.Join(string(c), name) }

func (c cgroups) isV2() bool {
	_, err := os.Stat(c.file("cgroup.controllers"))
	return err == nil
}

func (c cgroups) trees() ([]string, error) {
	if c.isV2() {
		return []string{string(c)}, nil
	}
	entries, err := os.ReadDir(string(c))
	var trees []string
	for _, entry := range entries {
		if entry.IsDir() { // cpu is often a link to cpu,cpuacct
			trees = append(trees, c.file(entry.Name()))
		}
	}
	return trees, err
}

// delegate passes every v2 controller down from the root, as the kubelet refuses a cgroup that lacks one,
// and runc would do the same unasked. It notes in record what restore must undo.
func (c cgroups) delegate(record string) error {
	if !c.isV2() {
		return nil
	}
	available, err := os.ReadFile(c.file("cgroup.controllers"))
	if err != nil {
		return err
	}
	enabled, err := os.ReadFile(c.file("cgroup.subtree_control"))
	if err != nil {
		return err
	}
	missing := slices.DeleteFunc(strings.Fields(string(available)), func(controller string) bool {
		return slices.Contains(strings.Fields(string(enabled)), controller)
	})
	if len(missing) == 0 {
		return nil
	}
	if err := writeJSON(record, missing); err != nil {
		return err
	}
	if err := os.WriteFile(c.file("cgroup.subtree_control"), []byte("+"+strings.Join(missing, " +")), 0); err != nil {
		return fmt.Errorf("enable cgroup controllers %v (in a container, first move its processes out of its root cgroup): %w", missing, err)
	}
	return nil
}

// restore is best effort: the kernel refuses while anyone else, such as a second lab, uses a controller.
func (c cgroups) restore(record string) {
	var controllers []string
	if readJSON(record, &controllers) != nil {
		return
	}
	for _, controller := range controllers {
		_ = os.WriteFile(c.file("cgroup.subtree_control"), []byte("-"+controller), 0)
	}
}

func (c cgroups) create(name string) error {
	trees, err := c.trees()
	if err != nil {
		return err
	}
	for _, tree := range trees {
		if err := os.MkdirAll(filepath.Join(tree, name), 0o755); err != nil {
			return err
		}
		// A v1 cpuset starts empty and takes no process. A v2 one inherits, and its root has no such files.
		for _, setting := range []string{"cpuset.cpus", "cpuset.mems"} {
			value, err := os.ReadFile(filepath.Join(tree, setting))
			if err == nil {
				err = os.WriteFile(filepath.Join(tree, name, setting), value, 0o644)
			}
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	return nil
}

func (c cgroups) remove(name string) error {
	trees, err := c.trees()
	for _, tree := range trees {
		err = errors.Join(err, removeCgroup(filepath.Join(tree, name), time.Now().Add(10*time.Second)))
	}
	return err
}

// removeCgroup removes folders only, children first: a cgroup's files cannot be unlinked.
func removeCgroup(dir string, deadline time.Time) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	for _, entry := range entries {
		if entry.IsDir() {
			if err := removeCgroup(filepath.Join(dir, entry.Name()), deadline); err != nil {
				return err
			}
		}
	}
	for {
		// A killed process takes a moment to leave its cgroup.
		if err := os.Remove(dir); !errors.Is(err, syscall.EBUSY) || time.Now().After(deadline) {
			return err
		}
		time.Sleep(20 * time.Millisecond)
	}
}
