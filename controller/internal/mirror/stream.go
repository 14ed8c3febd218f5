package mirror

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

// Collection is the part of a typed client that a Mirror reads.
type Collection[L runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// Source adapts a typed client of the clientset. only narrows the collection by its selectors.
func Source[L runtime.Object](clientset any, collection Collection[L], only metav1.ListOptions) cache.ListerWatcher {
	return cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			options.FieldSelector, options.LabelSelector = only.FieldSelector, only.LabelSelector
			// Version 0 allows a stale answer, which could lack what the last leader handed out.
			if options.ResourceVersion == "0" {
				options.ResourceVersion = ""
			}
			return collection.List(ctx, options)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.FieldSelector, options.LabelSelector = only.FieldSelector, only.LabelSelector
			return collection.Watch(ctx, options)
		},
	}, clientset)
}

// stream is the side of a Mirror that the reflector writes to. The reflector checks the types.
type stream[T Object] struct{ *Mirror[T] }

func (s stream[T]) Add(event any) error { return s.Update(event) }

func (s stream[T]) Update(event any) error {
	object := event.(T)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.streamed = object.GetResourceVersion()
	if !s.deleted[object.GetUID()] && !s.overtaken(object) {
		s.put(object)
	}
	return nil
}

func (s stream[T]) Delete(event any) error {
	object := event.(T)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.streamed = object.GetResourceVersion()
	delete(s.deleted, object.GetUID())
	if !s.overtaken(object) {
		s.remove(Key(object))
	}
	return nil
}

func (s stream[T]) Replace(list []any, version string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.streamed = version
	clear(s.deleted)
	listed := make(map[string]bool, len(list))
	for _, item := range list {
		object := item.(T)
		listed[Key(object)] = true
		s.put(object)
	}
	for key := range s.objects {
		if !listed[key] {
			s.remove(key)
		}
	}
	s.once.Do(func() { close(s.synced) })
	return nil
}

func (s stream[T]) Resync() error { return nil }
