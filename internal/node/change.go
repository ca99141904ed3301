package node

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/roster"
)

// longestJoinerWait bounds the wait of an activation for a joiner that is not ready.
const longestJoinerWait = 30 * time.Second

// Change is an activation or a deactivation.
type Change struct{ Activate, Deactivate []int }

// Outcome is what became of a change.
type Outcome struct {
	Epoch uint64
	// Dropped holds the ranks that were lost while the change was being made.
	Dropped []int
}

// Change makes a change, unless another member has, and shows it in the user's mask. It waits,
// bounded, for joiners. pause finishes this rank's earlier calls and holds back its later ones while
// it runs propose, which it tells how many rounds the planes have had.
func (t *Team) Change(ctx context.Context, change Change, pause func(propose func(roster.Rounds) error) error) (Outcome, error) {
	before := t.Seating()
	named := slices.Concat(change.Activate, change.Deactivate)
	for _, rank := range named {
		if rank < 0 || rank >= before.Capacity {
			return Outcome{}, fault.Rejected("there is no rank %d in a group with room for %d", rank, before.Capacity)
		}
	}
	if before.Local {
		return Outcome{}, cmp.Or(t.Failure(), fault.Rejected("this rank has not joined the group"))
	}
	needed, err := t.awaitJoiners(ctx, change, before)
	if needed && err == nil {
		err = pause(func(rounds roster.Rounds) error { return t.propose(change, before, rounds) })
	}
	if err != nil {
		return Outcome{}, err
	}
	t.node.mu.Lock()
	defer t.node.mu.Unlock()
	for _, rank := range named {
		t.roster.Show(rank)
	}
	t.publish()
	outcome := Outcome{Epoch: t.epoch()}
	for rank, absent := range t.Seating().Absent {
		expected := before.Absent[rank] == nil || slices.Contains(change.Activate, rank)
		if absent != nil && expected && !t.roster.Gone[rank].Dismissed {
			outcome.Dropped = append(outcome.Dropped, rank)
		}
	}
	return outcome, nil
}

// remaining returns what the log has not done yet, and a rank of it that does not wait to join, or -1.
func (t *Team) remaining(change Change, before *Seating) (rest Change, unready int) {
	r, unready := t.roster, -1
	for _, rank := range slices.Compact(slices.Sorted(slices.Values(change.Activate))) {
		// Another caller's activation counts even if the joiner has died since.
		if seat := r.Seats[rank]; r.Active(rank) || seat != before.Seats[rank] || (!t.mask.Knows(seat) && !r.Waits(rank)) {
			continue
		}
		if rest.Activate = append(rest.Activate, rank); !r.Waits(rank) {
			unready = rank
		}
	}
	for _, rank := range slices.Compact(slices.Sorted(slices.Values(change.Deactivate))) {
		if seat, seated := r.Seats[rank]; seated && seat == before.Seats[rank] && !r.Gone[rank].Dismissed {
			rest.Deactivate = append(rest.Deactivate, rank)
		}
	}
	return rest, unready
}

func (c Change) empty() bool { return len(c.Activate)+len(c.Deactivate) == 0 }

func (t *Team) awaitJoiners(ctx context.Context, change Change, before *Seating) (needed bool, err error) {
	limit, began := min(t.Timeout(), longestJoinerWait), time.Now()
	err = t.node.await(ctx, func() (bool, error) {
		rest, unready := t.remaining(change, before)
		switch needed = !rest.empty(); {
		case !needed && change.Activate == nil:
			return true, nil
		case t.Err() != nil:
			return true, t.Err()
		case unready >= 0 && time.Since(began) > limit:
			return true, fault.Rejected("rank %d did not ask to join within %s", unready, limit)
		}
		return unready < 0, nil
	})
	return needed, err
}

// propose cannot be cancelled: the note may take effect at any time, from this rank's next call on.
func (t *Team) propose(change Change, before *Seating, rounds roster.Rounds) error {
	return t.node.await(context.Background(), func() (done bool, err error) {
		rest, unready := t.remaining(change, before)
		switch {
		case t.posting() && t.Err() == nil:
			return false, nil
		case rest.empty():
			return true, nil
		case t.Err() != nil:
			return true, t.Err()
		case unready >= 0:
			return true, fault.Rejected("rank %d stopped waiting to join", unready)
		case !t.node.resident():
			return true, errors.New("mooncake: this rank is not in the job, and must join one of its groups first")
		}
		t.post(t.roster.Propose(rest.Activate, rest.Deactivate, rounds))
		return false, nil
	})
}

// Sync brings the user's mask up to the log, and reports whether that changed it.
func (t *Team) Sync() (changed bool, err error) {
	version := t.Seating().Version
	err = t.Consult(func(r *roster.Roster, _ bool, _ *roster.Note) { r.Sync() })
	return t.Seating().Version != version, err
}

// ShowDepartures takes the ranks that deactivated themselves out of the user's mask.
func (t *Team) ShowDepartures() {
	t.node.mu.Lock()
	defer t.node.mu.Unlock()
	t.consult(func(r *roster.Roster, _ bool, _ *roster.Note) { r.ShowDepartures() })
}
