package main

import (
	"fmt"
	"os/exec"
	"path"
	"regexp"

	"github.com/keeplb/keeplb/e2e/rig"
)

// growing are the packages that allocate, plan and render.
var growing = []string{"./ipam", "./controller/internal/ledger", "./speaker"}

func growth(t *trial) {
	benchtime := "3s"
	if t.short {
		benchtime = "1x"
	}
	for _, pkg := range growing {
		test := exec.CommandContext(t.ctx, "go", "test", "-run", "^$", "-bench", ".", "-benchtime", benchtime, "-count", fmt.Sprint(t.trials), pkg)
		test.Dir = rig.Path(".")
		out, err := test.CombinedOutput()
		if err != nil {
			t.must(fmt.Errorf("%s: %w: %s", test, err, out))
		}
		runs := parseBenchmarks(string(out))
		if len(runs) == 0 {
			t.must(fmt.Errorf("%s has no benchmark that uses growthtest", pkg))
		}
		for _, run := range runs {
			title := path.Base(pkg) + " " + run.name
			t.record(title+": 10,000 take", run.milliseconds, "%.1f ms", low)
			t.record(title+": growth in time", run.growth, "%.1f x", atMost(10))
			t.record(title+": growth in bytes allocated", run.bytesGrowth, "%.1f x", low)
		}
	}
}

// growthRun is one line that growthtest reports.
type growthRun struct {
	name                              string
	bytesGrowth, growth, milliseconds float64
}

var benchmarkLine = regexp.MustCompile(`(?m)^Benchmark(\S+?)(?:-\d+)?\s+\d+\s+([\d.]+) bytes-growth\s+([\d.]+) growth\s+([\d.]+) ms`)

func parseBenchmarks(out string) (runs []growthRun) {
	for _, line := range benchmarkLine.FindAllStringSubmatch(out, -1) {
		runs = append(runs, growthRun{line[1], number(line[2]), number(line[3]), number(line[4])})
	}
	return runs
}
