package rendezvous

import "slices"

// A waiter stands for a client that waits for keys to exist, or for a counter to reach a target.
type waiter struct {
	released  chan struct{}
	isCounter bool
	target    int64

	// Guarded by the table's lock.
	missing      map[string]struct{}
	wokenByQueue bool
	queueKey     string
}

func newWaiter() *waiter {
	return &waiter{released: make(chan struct{}), missing: map[string]struct{}{}}
}

func (w *waiter) isReleased() bool {
	select {
	case <-w.released:
		return true
	default:
		return false
	}
}

func (w *waiter) found(key string) {
	delete(w.missing, key)
	w.releaseIfComplete()
}

func (w *waiter) releaseIfComplete() {
	if len(w.missing) == 0 {
		close(w.released)
	}
}

// awaitKeys returns a waiter that is released once each key has existed.
func (t *table) awaitKeys(keys []string) *waiter {
	t.mu.Lock()
	defer t.mu.Unlock()
	w := newWaiter()
	for _, key := range keys {
		if _, repeated := w.missing[key]; !repeated && !t.existsLocked(key) {
			t.enlistLocked(w, key)
		}
	}
	w.releaseIfComplete()
	return w
}

// awaitCount returns a waiter that is released once the counter under key is at least target.
func (t *table) awaitCount(key string, target int64) *waiter {
	t.mu.Lock()
	defer t.mu.Unlock()
	w := newWaiter()
	w.isCounter, w.target = true, target
	if count, err := t.counterLocked(key); err != nil || count < target {
		t.enlistLocked(w, key)
	}
	w.releaseIfComplete()
	return w
}

// withdraw ends a wait. If a queued item woke the waiter and it will not pop, the next one may.
func (t *table) withdraw(w *waiter, willPop bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for key := range w.missing {
		t.delistLocked(key, func(other *waiter) bool { return other == w })
	}
	if w.wokenByQueue && !willPop && len(t.queues[w.queueKey]) > 0 {
		t.wakeOneLocked(w.queueKey)
	}
}

func (t *table) enlistLocked(w *waiter, key string) {
	w.missing[key] = struct{}{}
	t.waiters[key] = append(t.waiters[key], w)
}

func (t *table) delistLocked(key string, leaves func(*waiter) bool) {
	if rest := slices.DeleteFunc(t.waiters[key], leaves); len(rest) > 0 {
		t.waiters[key] = rest
	} else {
		delete(t.waiters, key)
	}
}

func (t *table) wakeAllLocked(key string) {
	if len(t.waiters[key]) == 0 {
		return
	}
	count, err := t.counterLocked(key)
	t.delistLocked(key, func(w *waiter) bool {
		if w.isCounter && (err != nil || count < w.target) {
			return false
		}
		w.found(key)
		return true
	})
}

// wakeOneLocked releases one waiter for one queued item: PyTorch's client raises if it is woken
// and then finds the queue empty.
func (t *table) wakeOneLocked(key string) {
	taken := false
	t.delistLocked(key, func(w *waiter) bool {
		if taken || w.isCounter {
			return false
		}
		w.found(key)
		if w.isReleased() {
			taken, w.wokenByQueue, w.queueKey = true, true, key
		}
		return true
	})
}
