// Package task is the outcome of work that finishes later.
package task

import (
	"sync"
	"sync/atomic"
)

// Outcome is set once. Its zero value is unfinished.
type Outcome struct {
	finished atomic.Bool
	err      error

	mu        sync.Mutex
	listeners []func(error)
}

// Finish sets the outcome and calls the listeners, unless it is set already.
func (o *Outcome) Finish(err error) {
	o.mu.Lock()
	if o.finished.Load() {
		o.mu.Unlock()
		return
	}
	o.err = err
	o.finished.Store(true)
	listeners := o.listeners
	o.listeners = nil
	o.mu.Unlock()
	for _, listener := range listeners {
		listener(err)
	}
}

// Test reports whether the outcome is set, and what it is.
func (o *Outcome) Test() (finished bool, err error) {
	if !o.finished.Load() {
		return false, nil
	}
	return true, o.err
}

// Notify calls listener with the outcome: at once if it is set, else from whatever finishes it.
func (o *Outcome) Notify(listener func(error)) {
	o.mu.Lock()
	if !o.finished.Load() {
		o.listeners = append(o.listeners, listener)
		o.mu.Unlock()
		return
	}
	o.mu.Unlock()
	listener(o.err)
}
