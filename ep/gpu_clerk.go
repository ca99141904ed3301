package ep

import (
	"sync/atomic"
	"time"

	"github.com/mooncake-go/mooncake/internal/layout"
	"github.com/mooncake-go/mooncake/internal/roster"
	"github.com/mooncake-go/mooncake/internal/transport/nvlink"
)

// clerk puts the questions of the kernels to the referee.
type clerk struct {
	referee *referee
	window  *nvlink.Window
	view    atomic.Pointer[roster.View]
	// limited says that some call, perhaps in a graph, has a timeout of its own.
	limited atomic.Bool
}

// Expects is for nvlink.Clerk.
func (c *clerk) Expects() bool { return c.limited.Load() || c.window.Misses(c.view.Load().Others) }

// Answer is for nvlink.Clerk.
func (c *clerk) Answer(open []*nvlink.Inquiry) {
	team := c.referee.team
	for _, q := range open {
		s := stall{
			plane: roster.GPU, view: c.view.Load(), call: q.Call, attempt: q.Basis, missing: q.Missing.List(),
			lacks: q.Hopeless, passedLimit: time.Duration(q.Detail[0]),
		}
		if q.Overdue {
			s.overdue = team.Timeout()
		}
		switch ruled, err := c.referee.rule(s); {
		case err != nil:
			_ = team.GiveUp(err)
		case ruled.redo != 0:
			if q.Detail[1] != 0 {
				// The call's mask tells of the loss.
				_ = c.referee.takeLoss(roster.GPU)
			}
			q.Reply(layout.Answer{Base: ruled.redo, Vacated: layout.RanksOf(ruled.lost...)})
		case ruled.gone != nil:
			q.Reply(layout.Answer{Vacated: layout.RanksOf(ruled.gone...)})
		}
	}
}
