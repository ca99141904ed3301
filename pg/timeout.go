package pg

import (
	"context"
	"time"

	"github.com/mooncake-go/mooncake/internal/task"
)

// WithTimeout returns a context that replaces the group's timeout for the host calls that get it.
// Unlike a deadline it can be longer than the group's, and its error names the late ranks.
func WithTimeout(ctx context.Context, timeout time.Duration) context.Context {
	return task.WithTimeout(ctx, timeout)
}
