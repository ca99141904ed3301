// Package rendezvous is the key-value store through which ranks find each other. Its client and
// server speak PyTorch's TCPStore protocol, so either works with PyTorch's other half.
package rendezvous

import "context"

// Store is what a group needs from a key-value store. It is safe for concurrent use.
type Store interface {
	// Set stores value under key, replacing any earlier value.
	Set(ctx context.Context, key string, value []byte) error
	// Get returns the value under key, and waits until there is one or ctx ends.
	Get(ctx context.Context, key string) ([]byte, error)
	// Check reports, without waiting, whether every key has a value.
	Check(ctx context.Context, keys ...string) (bool, error)
}
