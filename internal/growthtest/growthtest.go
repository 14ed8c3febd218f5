// Package growthtest measures, in a Go benchmark, how work grows with the number of Services.
package growthtest

import (
	"runtime"
	"testing"
	"time"
)

const small, large = 1_000, 10_000

// Measure reports the time for 10,000 Services as "ms", and over that for 1,000 as "growth" and,
// in bytes allocated, as "bytes-growth". The sizes take turns, since a machine's speed wanders.
func Measure(b *testing.B, prepare func(services int) (work func())) {
	few, many := &side{work: prepare(small), runs: large / small}, &side{work: prepare(large), runs: 1}
	for b.Loop() {
		few.turn()
		many.turn()
	}
	b.ReportMetric(0, "ns/op") // it would be the sum of both
	b.ReportMetric(many.took.Seconds()*1e3/float64(b.N), "ms")
	b.ReportMetric(float64(few.runs)*many.took.Seconds()/few.took.Seconds(), "growth")
	b.ReportMetric(float64(few.runs)*float64(many.bytes)/float64(few.bytes), "bytes-growth")
}

type side struct {
	work  func()
	runs  int
	took  time.Duration
	bytes uint64
}

func (s *side) turn() {
	var before, after runtime.MemStats
	runtime.GC() // off the clock, so that neither size pays for what the other left
	runtime.ReadMemStats(&before)
	began := time.Now()
	for range s.runs {
		s.work()
	}
	s.took += time.Since(began)
	runtime.ReadMemStats(&after)
	s.bytes += after.TotalAlloc - before.TotalAlloc
}
