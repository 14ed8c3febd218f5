// Command soak is a long chaos run in a lab.
package main

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/keeplb/keeplb/e2e/chaos"
	"github.com/keeplb/keeplb/e2e/lab"
	"github.com/keeplb/keeplb/e2e/rig"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "soak:", err)
		os.Exit(1)
	}
	fmt.Println("soak: passed")
}

func run() error {
	opts := chaos.Options{Logf: func(format string, args ...any) {
		fmt.Println(time.Now().UTC().Format(time.TimeOnly), fmt.Sprintf(format, args...))
	}}
	attach := flag.Bool("attach", false, "use the lab that is running, which must have keeplb")
	quick := flag.Bool("quick", false, "make only the faults that are over in seconds")
	flag.Uint64Var(&opts.Seed, "seed", 0, "the seed of the steps (default: a random one)")
	flag.IntVar(&opts.Steps, "steps", 0, "end after so many steps, if -duration has not passed by then")
	flag.DurationVar(&opts.Duration, "duration", 8*time.Minute, "begin no step after this time")
	flag.Parse()
	if flag.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q", flag.Arg(0))
	}
	if opts.Seed == 0 {
		opts.Seed = 1 + rand.Uint64N(1e6)
	}
	if *quick {
		opts.Pace = chaos.Quick
	}

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	soak := func(ctx context.Context, l *lab.Lab) error {
		opts.OnFailure = func() {
			dir := rig.Path(fmt.Sprint("dist/failed/soak-", opts.Seed))
			ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
			defer cancel()
			if err := l.Dump(ctx, dir); err != nil {
				opts.Logf("saving the cluster's state: %v", err)
			}
			opts.Logf("the cluster's state is in %s", dir)
		}
		return chaos.Run(ctx, rig.New(l), opts)
	}
	if *attach {
		l, err := lab.Attach("")
		if err != nil {
			return err
		}
		return soak(ctx, l)
	}
	return lab.Run(ctx, lab.Options{Progress: os.Stdout}, func(ctx context.Context, l *lab.Lab) error {
		if err := rig.New(l).Install(ctx); err != nil {
			return err
		}
		return soak(ctx, l)
	})
}
