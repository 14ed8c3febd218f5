package cluster

import "fmt"

// store feeds a reflector's objects to a Watcher. Unlike an informer's cache it keeps no whole
// object, which matters on every node of a large cluster.
type store[T any] struct {
	watcher *Watcher
	listed  *bool
	// put and remove report whether the View has changed.
	put, remove func(T) bool
	// retain drops what a full list no longer has; put follows for each item.
	retain func([]T)
}

func (s store[T]) Add(object any) error    { return s.edit(object, s.put) }
func (s store[T]) Update(object any) error { return s.edit(object, s.put) }
func (s store[T]) Delete(object any) error { return s.edit(object, s.remove) }
func (s store[T]) Resync() error           { return nil }

func (s store[T]) edit(object any, apply func(T) bool) error {
	typed, ok := object.(T)
	if !ok {
		return fmt.Errorf("unexpected %T in a watch", object)
	}
	s.watcher.mu.Lock()
	changed := apply(typed)
	s.watcher.mu.Unlock()
	if changed {
		s.watcher.changed()
	}
	return nil
}

func (s store[T]) Replace(objects []any, _ string) error {
	all := make([]T, len(objects))
	for i, object := range objects {
		var ok bool
		if all[i], ok = object.(T); !ok {
			return fmt.Errorf("unexpected %T in a list", object)
		}
	}
	s.watcher.mu.Lock()
	s.retain(all)
	for _, object := range all {
		s.put(object)
	}
	*s.listed = true
	s.watcher.mu.Unlock()
	s.watcher.changed()
	return nil
}
