package lab

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"testing/fstest"
)

func fakeCgroups(t *testing.T, files map[string]string) cgroups {
	t.Helper()
	tree := fstest.MapFS{}
	for name, content := range files {
		tree[name] = &fstest.MapFile{Data: []byte(content)}
	}
	dir := t.TempDir()
	must(t, os.CopyFS(dir, tree))
	return cgroups(dir)
}

func wantFile(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Errorf("%s holds %q (%v), want %q", path, got, err, want)
	}
}

func TestCgroupV1GetsAFolderInEveryTree(t *testing.T) {
	c := fakeCgroups(t, map[string]string{"cpu,cpuacct/tasks": "", "cpuset/cpuset.cpus": "0-3", "cpuset/cpuset.mems": "0"})
	must(t, os.Symlink("cpu,cpuacct", c.file("cpu")))

	must(t, c.create("n1"))

	_, err := os.Stat(c.file("cpu/n1"))
	must(t, err)
	wantFile(t, c.file("cpuset/n1/cpuset.cpus"), "0-3")
	wantFile(t, c.file("cpuset/n1/cpuset.mems"), "0")
}

func TestCgroupV2GetsOneFolderAndLosesItWithItsChildren(t *testing.T) {
	c := fakeCgroups(t, map[string]string{"cgroup.controllers": "cpu", "system.slice/cgroup.procs": ""})

	must(t, c.create("n1"))
	if made, _ := fs.Glob(os.DirFS(string(c)), "*/n1"); len(made) > 0 {
		t.Errorf("made %v inside other cgroups", made)
	}
	must(t, os.Mkdir(c.file("n1/kubepods"), 0o755))

	must(t, c.remove("n1"))
	if _, err := os.Stat(c.file("n1")); err == nil {
		t.Error("the cgroup is still there")
	}
	must(t, c.remove("n1"))
}

func TestCgroupV2RestoresOnlyWhatItEnabled(t *testing.T) {
	c := fakeCgroups(t, map[string]string{
		"cgroup.controllers":     "cpuset cpu memory pids\n",
		"cgroup.subtree_control": "cpuset memory pids\n",
	})
	record := filepath.Join(t.TempDir(), delegatedFile)

	must(t, c.delegate(record))
	wantFile(t, c.file("cgroup.subtree_control"), "+cpu")

	c.restore(record)
	wantFile(t, c.file("cgroup.subtree_control"), "-cpu")
}
