package rendezvous

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
)

// A table is a server's state. It does no I/O, so no client can hold its lock for long. The bytes
// of a stored value never change, so replies are written from them after the lock is released.
type table struct {
	mu      sync.Mutex
	values  map[string][]byte
	queues  map[string][][]byte  // never empty
	waiters map[string][]*waiter // never empty; oldest first
}

func newTable() *table {
	return &table{
		values:  map[string][]byte{},
		queues:  map[string][][]byte{},
		waiters: map[string][]*waiter{},
	}
}

func (t *table) setLocked(key string, value []byte) {
	t.values[key] = value
	t.wakeAllLocked(key)
}

func (t *table) set(keys []string, values [][]byte) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i, key := range keys {
		t.setLocked(key, values[i])
	}
}

// get reads a missing key as empty, because the protocol cannot say "missing".
func (t *table) get(keys []string) [][]byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	values := make([][]byte, len(keys))
	for i, key := range keys {
		values[i] = t.values[key]
	}
	return values
}

func (t *table) compareSet(key string, expected, desired []byte) []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	current, exists := t.values[key]
	switch {
	case bytes.Equal(current, expected):
		t.setLocked(key, desired)
		return desired
	case exists:
		return current
	default:
		return expected // as PyTorch does
	}
}

func (t *table) append(key string, suffix []byte) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if size := len(t.values[key]) + len(suffix); size > MaxMessageBytes {
		return tooLarge("value", size, MaxMessageBytes)
	}
	t.setLocked(key, append(t.values[key], suffix...))
	return nil
}

func (t *table) counterLocked(key string) (int64, error) {
	text, exists := t.values[key]
	if !exists {
		return 0, nil
	}
	// The parser copies its input, and this runs under the lock.
	const maxCounterBytes = 64
	if len(text) > maxCounterBytes {
		return 0, tooLarge("counter", len(text), maxCounterBytes)
	}
	return strconv.ParseInt(string(bytes.TrimSpace(text)), 10, 64)
}

func (t *table) add(key string, delta int64) (int64, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	count, err := t.counterLocked(key)
	if err != nil {
		return 0, fmt.Errorf("add to %q: %w", key, err)
	}
	t.setLocked(key, strconv.AppendInt(nil, count+delta, 10))
	return count + delta, nil
}

func (t *table) delete(key string) (deleted int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	before := len(t.values)
	delete(t.values, key)
	return before - len(t.values)
}

func (t *table) existsLocked(key string) bool {
	_, exists := t.values[key]
	return exists || len(t.queues[key]) > 0
}

func (t *table) check(keys []string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return !slices.ContainsFunc(keys, func(key string) bool { return !t.existsLocked(key) })
}

func (t *table) numKeys() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.values)
}

func (t *table) listKeys() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Keys(t.values))
}

func (t *table) queuePush(key string, value []byte) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.queues[key] = append(t.queues[key], value)
	t.wakeOneLocked(key)
}

func (t *table) queuePop(key string) (value []byte, lengthBefore int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	queue := t.queues[key]
	if len(queue) == 0 {
		return nil, 0
	}
	value, queue[0] = queue[0], nil
	if len(queue) == 1 {
		delete(t.queues, key)
	} else {
		t.queues[key] = queue[1:]
	}
	return value, len(queue)
}

func (t *table) queueLen(key string) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.queues[key])
}
