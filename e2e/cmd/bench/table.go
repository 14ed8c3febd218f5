package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
)

// unit is the format of a figure's values.
type unit string

const (
	seconds   unit = "%.2f s"
	count     unit = "%.0f"
	ratio     unit = "%.3f x"
	percent   unit = "%.1f %%"
	megabytes unit = "%.1f MB"
	gigabits  unit = "%.2f Gb/s"
	perSecond unit = "%.0f /s"
)

func (u unit) format(value float64) string { return fmt.Sprintf(string(u), value) }

// target says which values are better, and which are good enough.
type target struct {
	limit          float64
	bounded        bool
	higherIsBetter bool
}

// These have no limit.
var (
	low  = target{}
	high = target{higherIsBetter: true}
)

var none = atMost(0)

func atMost(limit float64) target  { return target{limit: limit, bounded: true} }
func atLeast(limit float64) target { return target{limit: limit, bounded: true, higherIsBetter: true} }

func (t target) missedBy(value float64) bool {
	if t.higherIsBetter {
		return t.bounded && value < t.limit
	}
	return t.bounded && value > t.limit
}

type figure struct {
	name    string
	unit    unit
	target  target
	samples []float64
}

func median(samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func (f *figure) worst() float64 {
	if f.target.higherIsBetter {
		return slices.Min(f.samples)
	}
	return slices.Max(f.samples)
}

func (f *figure) verdict() string {
	switch {
	case f.target.missedBy(median(f.samples)):
		return "MISSED"
	case f.target.missedBy(f.worst()):
		return "MISSED by the worst"
	case f.target.bounded:
		return "ok"
	}
	return ""
}

func (f *figure) limit() string {
	switch {
	case !f.target.bounded:
		return ""
	case f.target.higherIsBetter:
		return ">= " + f.unit.format(f.target.limit)
	case f.target == none:
		return "0"
	}
	return "<= " + f.unit.format(f.target.limit)
}

// results are one case's figures, over all its trials.
type results struct {
	// judged is false for another load balancer, which has promised nothing.
	judged  bool
	figures []*figure
	notes   []string
}

func (r *results) record(name string, value float64, u unit, goal target) {
	goal.bounded = goal.bounded && r.judged
	i := slices.IndexFunc(r.figures, func(f *figure) bool { return f.name == name })
	if i < 0 {
		i, r.figures = len(r.figures), append(r.figures, &figure{name: name, unit: u, target: goal})
	}
	r.figures[i].samples = append(r.figures[i].samples, value)
}

func (r *results) timed(name string, d time.Duration, goal target) {
	r.record(name, d.Seconds(), seconds, goal)
}

func (r *results) counted(name string, n int, goal target) { r.record(name, float64(n), count, goal) }

func (r *results) note(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !slices.Contains(r.notes, text) {
		r.notes = append(r.notes, text)
	}
}

// table prints each case as it ends.
type table struct {
	out            io.Writer
	met            int
	missed, failed []string
}

func (t *table) row(name, samples, median, worst, limit, verdict string) {
	line := fmt.Sprintf("  %-60s %3s %11s %11s %12s  %s", name, samples, median, worst, limit, verdict)
	fmt.Fprintln(t.out, strings.TrimRight(line, " "))
}

func (t *table) header() {
	fmt.Fprintln(t.out)
	t.row("", "n", "median", "worst", "target", "")
}

func (t *table) begin(title, about string) { fmt.Fprintf(t.out, "%s: %s\n", title, about) }

func (t *table) end(title string, r *results, took time.Duration, err error) {
	for _, f := range r.figures {
		t.row(f.name, fmt.Sprint(len(f.samples)), f.unit.format(median(f.samples)), f.unit.format(f.worst()), f.limit(), f.verdict())
		if f.target.missedBy(f.worst()) {
			t.missed = append(t.missed, title+": "+f.name)
		} else if f.target.bounded {
			t.met++
		}
	}
	for _, note := range r.notes {
		fmt.Fprintln(t.out, "  note:", note)
	}
	if err != nil {
		fmt.Fprintln(t.out, "  ERROR:", err)
		t.failed = append(t.failed, title)
	}
	fmt.Fprintf(t.out, "  (%s)\n", took.Round(time.Second))
}

func (t *table) conclude(took time.Duration) error {
	fmt.Fprintf(t.out, "\n%d targets met and %d missed, in %s\n", t.met, len(t.missed), cmp.Or(took.Round(time.Second), took))
	for _, name := range t.missed {
		fmt.Fprintln(t.out, "MISSED", name)
	}
	if len(t.failed) > 0 {
		return fmt.Errorf("could not measure %s", strings.Join(t.failed, ", "))
	}
	return nil
}
