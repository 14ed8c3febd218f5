package lab

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestKillChecksWhoHasThePID(t *testing.T) {
	for name, tc := range map[string]struct {
		edit func(*identity)
		dies bool
	}{
		"the recorded process":  {func(*identity) {}, true},
		"a later process":       {func(id *identity) { id.Started = "1" }, false},
		"one from another boot": {func(id *identity) { id.Boot = "earlier" }, false},
	} {
		t.Run(name, func(t *testing.T) {
			sleeper := exec.CommandContext(t.Context(), "sleep", "60")
			must(t, sleeper.Start())
			t.Cleanup(func() { _ = sleeper.Wait() })
			id, err := identify(sleeper.Process.Pid)
			must(t, err)
			tc.edit(&id)
			record := filepath.Join(t.TempDir(), "sleep.pid")
			must(t, writeJSON(record, id))

			must(t, kill(record))

			if _, err := identify(id.PID); errors.Is(err, os.ErrProcessDone) != tc.dies {
				t.Errorf("after kill: %v; want dead = %v", err, tc.dies)
			}
			if _, err := os.Stat(record); err == nil {
				t.Error("the record is still there")
			}
		})
	}
}

func TestALabHasOneOwner(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "lab")
	first, err := own(dir)
	must(t, err)
	if _, err := own(dir); err == nil || !strings.Contains(err.Error(), "process "+strconv.Itoa(os.Getpid())) {
		t.Fatalf("a second owner got %v, want an error that names the first", err)
	}
	must(t, first.Close())
	second, err := own(dir)
	must(t, err)
	must(t, second.Close())
}

func TestALinkIsNotALabsFolder(t *testing.T) {
	link := filepath.Join(t.TempDir(), "lab")
	must(t, os.Symlink(t.TempDir(), link))
	if _, err := own(link); err == nil {
		t.Error("own followed a link, whose target a teardown would empty")
	}
}
