package task

import (
	"context"
	"time"
)

type timeoutKey struct{}

// WithTimeout returns a context whose waits for a live rank last this long, whatever their group's timeout.
func WithTimeout(ctx context.Context, timeout time.Duration) context.Context {
	// A wait tells that it is overdue by the timeout that has passed, with 0 for none.
	return context.WithValue(ctx, timeoutKey{}, max(timeout, time.Nanosecond))
}

// Timeout returns what WithTimeout put in ctx, or else usual.
func Timeout(ctx context.Context, usual time.Duration) time.Duration {
	if timeout, ok := ctx.Value(timeoutKey{}).(time.Duration); ok {
		return timeout
	}
	return usual
}

// Nap returns how long a wait that has lasted so long may sleep before it asks its context and the
// clock again. A context may learn of Ctrl-C only when it is asked.
func Nap(waited time.Duration) time.Duration {
	return min(max(waited/4, 10*time.Millisecond), 250*time.Millisecond)
}
