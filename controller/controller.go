// Package controller gives LoadBalancer Services their addresses. For each address it keeps a
// Deployment, which runs the election and carries the record that the speakers serve, and it
// reports on the Service what the speakers make of it. Traffic never depends on it.
package controller

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sync/errgroup"

	"github.com/keeplb/keeplb/controller/internal/metrics"
	"github.com/keeplb/keeplb/controller/internal/reconcile"
)

// Run serves metrics and probes, and reconciles whenever it holds the lease, until ctx ends.
func Run(ctx context.Context, config Config) error {
	options, err := config.options()
	if err != nil {
		return errors.Join(err, config.Listener.Close())
	}
	options.Metrics = metrics.New(config.Registry)

	group, ctx := errgroup.WithContext(ctx)
	server := &http.Server{Handler: handler(config.Registry), ReadHeaderTimeout: 5 * time.Second}
	group.Go(func() error {
		if err := server.Serve(config.Listener); !errors.Is(err, http.ErrServerClosed) {
			return fmt.Errorf("serving metrics: %w", err)
		}
		return nil
	})
	group.Go(func() error {
		err := lead(ctx, config, func(ctx context.Context) error {
			options.Metrics.Leader.Set(1)
			defer options.Metrics.Resign()
			return reconcile.Run(ctx, options)
		})
		return errors.Join(err, server.Close())
	})
	return group.Wait()
}

// handler answers both probes whether or not the API server does: a restart would not help, and
// a controller that waits for the lease is doing its job.
func handler(registry *prometheus.Registry) http.Handler {
	ok := func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte("ok\n")) }
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", ok)
	mux.HandleFunc("GET /readyz", ok)
	return mux
}
