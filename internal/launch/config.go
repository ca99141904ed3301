package launch

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/mooncake-go/mooncake/internal/layout"
)

// Config describes a job. Its fields are the flags of `mooncake run`, and errors name them so.
type Config struct {
	Ranks int
	// Args holds the program, and then its arguments.
	Args []string
	// Stdout and Stderr get the ranks' output, and Stderr the launcher's lines. Both must be safe
	// for concurrent use.
	Stdout, Stderr io.Writer
	// Listen is the store's address.
	Listen string
	// Respawn starts a replacement for a rank that fails.
	Respawn bool
	// MinLife is how long a process must run for its death not to count towards [MaxQuickDeaths].
	MinLife time.Duration
	// Linger is how long recent replacements and stopped ranks get once a rank has finished and only
	// they are left. They may be waiting for something that will never happen.
	Linger time.Duration
	// Grace is the time between the signal that ends a rank and SIGKILL.
	Grace time.Duration
}

func (c Config) check() error {
	switch {
	case c.Ranks < 1 || c.Ranks > layout.MaxRanks:
		return fmt.Errorf("-n is %d: a job has 1 to %d ranks", c.Ranks, layout.MaxRanks)
	case len(c.Args) == 0 || c.Args[0] == "":
		return errors.New("no program to run")
	case min(c.MinLife, c.Linger, c.Grace) <= 0:
		return errors.New("--min-life, --linger and --grace must be more than 0")
	}
	return nil
}
