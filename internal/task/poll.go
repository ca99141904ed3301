package task

import (
	"context"
	"time"

	"github.com/mooncake-go/mooncake/internal/memfd"
)

// Poll blocks until work that wakes nobody, such as a GPU's, has finished. It soon leaves the core free.
func Poll(ctx context.Context, finished func() (bool, error)) error {
	const yieldFor, longestNap = time.Millisecond, 20 * time.Millisecond
	for began := time.Now(); ; {
		if done, err := finished(); done || err != nil {
			return err
		}
		waited := time.Since(began)
		if waited < yieldFor {
			memfd.Yield()
			continue
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		time.Sleep(min(waited/16, longestNap))
	}
}
