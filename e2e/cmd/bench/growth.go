package main

import (
	"fmt"
	"maps"
	"os/exec"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/keeplb/keeplb/e2e/rig"
)

// growing are the packages that allocate, plan and render.
var growing = []string{"./ipam", "./controller/internal/ledger", "./speaker"}

func growth(t *trial) {
	benchtime := "500ms"
	if t.short {
		benchtime = "1x"
	}
	var unmeasured []string
	for _, pkg := range growing {
		test := exec.CommandContext(t.ctx, "go", "test", "-run", "^$", "-bench", ".", "-benchtime", benchtime, "-count", fmt.Sprint(t.trials), pkg)
		test.Dir = rig.Path(".")
		out, err := test.CombinedOutput()
		if err != nil {
			t.must(fmt.Errorf("%s: %w: %s", test, err, out))
		}
		pairs := parseBenchmarks(string(out))
		if len(pairs) == 0 {
			unmeasured = append(unmeasured, pkg)
		}
		for _, name := range slices.Sorted(maps.Keys(pairs)) {
			title := path.Base(pkg) + " " + name
			for _, large := range pairs[name].large {
				t.record(title+": 10,000 take", large/1e6, "%.1f ms", low)
				t.record(title+": growth", large/median(pairs[name].small), ratio, atMost(10))
			}
		}
	}
	if len(unmeasured) > 0 {
		t.must(fmt.Errorf("%v have no benchmark at both 1,000 and 10,000 Services", unmeasured))
	}
}

// sizes are the nanoseconds of one benchmark's runs at 1,000 and at 10,000 Services.
type sizes struct{ small, large []float64 }

var (
	benchmarkLine = regexp.MustCompile(`(?m)^Benchmark(\S+?)(?:-\d+)?\s+\d+\s+([\d.]+) ns/op`)
	sizeInName    = regexp.MustCompile(`/(?:[a-zA-Z]+=)?(10?000)(?:[_-][a-zA-Z]+)?(/|$)`)
)

func parseBenchmarks(out string) map[string]sizes {
	pairs := map[string]sizes{}
	for _, line := range benchmarkLine.FindAllStringSubmatch(out, -1) {
		size := sizeInName.FindStringSubmatch(line[1])
		if size == nil {
			continue
		}
		name := strings.Replace(line[1], size[0], size[2], 1)
		pair := pairs[name]
		if size[1] == "1000" {
			pair.small = append(pair.small, number(line[2]))
		} else {
			pair.large = append(pair.large, number(line[2]))
		}
		pairs[name] = pair
	}
	maps.DeleteFunc(pairs, func(_ string, pair sizes) bool { return len(pair.small) == 0 || len(pair.large) == 0 })
	return pairs
}
