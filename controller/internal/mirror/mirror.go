// Package mirror keeps a local copy of a collection of API objects. Unlike an informer's cache it
// takes in the results of our own writes, so a decision never rests on the state before the last one.
package mirror

import (
	"context"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/client-go/tools/cache"
)

// Object is a pointer to an API type.
type Object interface {
	comparable
	metav1.Object
	runtime.Object
}

// Mirror holds objects by namespace/name. Callers must not modify them.
type Mirror[T Object] struct {
	options Options[T]
	synced  chan struct{}
	once    sync.Once

	mu      sync.RWMutex
	objects map[string]T
	index   map[string]map[string]T
	// streamed is the version up to which the watch has reported.
	streamed string
	// deleted holds the objects that we deleted, until the watch agrees.
	deleted map[types.UID]bool
}

// Options configure a Mirror. Each may be nil.
type Options[T Object] struct {
	// Trim drops what is not needed from an object, before it is stored.
	Trim func(T)
	// Terms returns the words under which Find returns an object.
	Terms func(T) []string
	// Changed is told of every change; an absent side is nil. It must not use the Mirror.
	Changed func(before, after T)
}

// New returns an empty Mirror.
func New[T Object](options Options[T]) *Mirror[T] {
	return &Mirror[T]{
		options: options,
		synced:  make(chan struct{}),
		objects: map[string]T{},
		index:   map[string]map[string]T{},
		deleted: map[types.UID]bool{},
	}
}

// Run follows the source until ctx ends.
func (m *Mirror[T]) Run(ctx context.Context, source cache.ListerWatcher) {
	var kind T
	cache.NewReflector(source, kind, stream[T]{m}, 0).RunWithContext(ctx)
}

// Synced is closed once the first list is in.
func (m *Mirror[T]) Synced() <-chan struct{} { return m.synced }

// Key returns namespace/name, or the name of an object that has no namespace.
func Key(object metav1.Object) string { return cache.MetaObjectToName(object).String() }

// Get returns an object, or nil.
func (m *Mirror[T]) Get(key string) T {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.objects[key]
}

// List returns every object, in no order.
func (m *Mirror[T]) List() []T {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return values(m.objects)
}

// Find returns the objects that have the term, in no order.
func (m *Mirror[T]) Find(term string) []T {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return values(m.index[term])
}

func values[T any](objects map[string]T) []T {
	all := make([]T, 0, len(objects))
	for _, object := range objects {
		all = append(all, object)
	}
	return all
}

// Wrote takes in what the API server returned for a write.
func (m *Mirror[T]) Wrote(object T) {
	m.mu.Lock()
	defer m.mu.Unlock()
	// If the watch is further, it has reported this write, and perhaps a deletion after it.
	if newer(object.GetResourceVersion(), m.streamed) {
		m.put(object)
	}
}

// Deleted takes in a deletion of ours.
func (m *Mirror[T]) Deleted(object T) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if stored, ok := m.objects[Key(object)]; ok && stored.GetUID() == object.GetUID() {
		m.deleted[object.GetUID()] = true
		m.remove(Key(object))
	}
}

func newer(a, b string) bool {
	order, err := resourceversion.CompareResourceVersion(a, b)
	return err == nil && order > 0
}

// overtaken reports whether a write of ours is more recent than an event of the watch.
func (m *Mirror[T]) overtaken(event T) bool {
	stored, ok := m.objects[Key(event)]
	return ok && newer(stored.GetResourceVersion(), event.GetResourceVersion())
}

func (m *Mirror[T]) put(object T) {
	key := Key(object)
	before, had := m.objects[key]
	if had && before.GetResourceVersion() == object.GetResourceVersion() && before.GetUID() == object.GetUID() {
		return
	}
	object.SetManagedFields(nil)
	if m.options.Trim != nil {
		m.options.Trim(object)
	}
	m.unindex(key)
	m.objects[key] = object
	for _, term := range m.terms(object) {
		if m.index[term] == nil {
			m.index[term] = map[string]T{}
		}
		m.index[term][key] = object
	}
	m.changed(before, object)
}

func (m *Mirror[T]) remove(key string) {
	if before, had := m.objects[key]; had {
		m.unindex(key)
		delete(m.objects, key)
		var none T
		m.changed(before, none)
	}
}

func (m *Mirror[T]) unindex(key string) {
	object, had := m.objects[key]
	if !had {
		return
	}
	for _, term := range m.terms(object) {
		if delete(m.index[term], key); len(m.index[term]) == 0 {
			delete(m.index, term)
		}
	}
}

func (m *Mirror[T]) terms(object T) []string {
	if m.options.Terms == nil {
		return nil
	}
	return m.options.Terms(object)
}

func (m *Mirror[T]) changed(before, after T) {
	if m.options.Changed != nil {
		m.options.Changed(before, after)
	}
}
