package lab

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"
)

// identity names one process for good. A pid alone does not: the kernel reuses it, within a boot and across them.
type identity struct {
	PID     int
	Started string
	Boot    string
}

// identify returns os.ErrProcessDone for a process that is gone, or only waits to be reaped.
func identify(pid int) (identity, error) {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ESRCH) {
		return identity{}, os.ErrProcessDone
	}
	if err != nil {
		return identity{}, err
	}
	// The command's name, in parentheses, can hold anything. See proc_pid_stat(5) for the fields after it.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	state, threads, started := fields[0], fields[17], fields[19]
	// The first thread shows as a zombie while the others still run.
	if state == "X" || state == "Z" && threads == "1" {
		return identity{}, os.ErrProcessDone
	}
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return identity{PID: pid, Started: started, Boot: string(bytes.TrimSpace(boot))}, err
}

// recorded returns the process in a pid file, or os.ErrProcessDone if it no longer runs.
func recorded(record string) (identity, error) {
	var want identity
	if err := readJSON(record, &want); errors.Is(err, fs.ErrNotExist) {
		return identity{}, os.ErrProcessDone
	} else if err != nil {
		return identity{}, err
	}
	got, err := identify(want.PID)
	if err == nil && got != want {
		return identity{}, os.ErrProcessDone
	}
	return got, err
}

func send(record string, sig syscall.Signal) error {
	id, err := recorded(record)
	if err != nil {
		return err
	}
	return syscall.Kill(id.PID, sig)
}

// kill ends a recorded process and waits for it. It leaves alone a stranger that now has the pid.
func kill(record string) error {
	err := send(record, syscall.SIGKILL)
	for deadline := time.Now().Add(time.Minute); err == nil; _, err = recorded(record) {
		if time.Now().After(deadline) {
			return fmt.Errorf("the process in %s outlived SIGKILL by a minute", record)
		}
		time.Sleep(10 * time.Millisecond)
	}
	if errors.Is(err, os.ErrProcessDone) || errors.Is(err, syscall.ESRCH) {
		return os.RemoveAll(record)
	}
	return err
}

func (l *Lab) process(name string) (identity, error) { return recorded(l.file(name + ".pid")) }

// daemon starts cmd in a session of its own, so that it outlives this process and its terminal.
func (l *Lab) daemon(name string, cmd *exec.Cmd, cloneFlags uintptr) error {
	log, err := os.OpenFile(l.file(name+".log"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd.Dir, cmd.Stdout, cmd.Stderr = l.dir, log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Cloneflags: cloneFlags}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("start %s: %w", name, err)
	}
	id, err := identify(cmd.Process.Pid)
	if err == nil {
		err = writeJSON(l.file(name+".pid"), id)
	}
	go func() { _ = cmd.Wait() }() // Only reaps: await reports a daemon's death.
	if err != nil {
		_ = cmd.Process.Kill()
		return fmt.Errorf("record %s: %w%s", name, err, l.logTails(name))
	}
	return nil
}

// await polls check until it passes. It gives up at once if the named daemon dies, and then quotes its logs.
func (l *Lab) await(ctx context.Context, daemon string, check func(context.Context) error) error {
	deadline := time.Now().Add(3 * time.Minute)
	for {
		attempt, cancel := context.WithTimeout(ctx, 2*time.Second)
		err := check(attempt)
		cancel()
		if err == nil {
			return nil
		}
		if _, gone := l.process(daemon); gone != nil {
			return fmt.Errorf("%s: %w%s", daemon, gone, l.logTails(daemon))
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("%s is not ready: %w%s", daemon, err, l.logTails(daemon))
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("waiting for %s (%w): %w", daemon, err, ctx.Err())
		case <-time.After(200 * time.Millisecond):
		}
	}
}
