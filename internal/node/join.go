package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/membership"
	"github.com/mooncake-go/mooncake/internal/roster"
)

// A candidate asks the job's members again and again, since a team may be made or lost at any time.
const firstAskPause, longestAskPause = 2 * time.Millisecond, 250 * time.Millisecond

// joining is a team's part in joins, its own and its peers'.
type joining struct {
	// founders holds the links whose hellos are awaited, by rank, and greeted those whose have come.
	founders, greeted []*link
	// candidacy is nil unless this rank waits in Join.
	candidacy *candidacy
	holds     map[int]hold
}

type candidacy struct {
	seat roster.Seat
	// round numbers the last ask, which was sent when the team had seen so many notes.
	round, notes uint64
	asked        []membership.Member
	answers      map[membership.Member]answer
	// due is when to ask again, once the answers have been acted on.
	due, pause time.Duration
}

// Join waits until a member activates this rank, or founds the team if it has no member and all of its
// ranks that are in the job wait too. prepare runs first, once it is clear that the rank is not active.
// No call may be running. If Join fails, the team stays as it was.
func (t *Team) Join(ctx context.Context, prepare func() error) error {
	n := t.node
	if err := t.Failure(); err != nil {
		return err
	}
	if !t.Seating().Local && t.Err() == nil && t.awaitWord(ctx) == nil {
		return fault.Argument("this rank is active already: only a joiner, or a rank that was evicted or deactivated, can join")
	}
	if err := prepare(); err != nil {
		return err
	}
	ctx, cancel := t.bounded(ctx)
	defer cancel()
	for {
		err := n.enter(ctx)
		if err == nil {
			err = t.stand(ctx)
		}
		if !errors.Is(err, errOutAgain) {
			if err != nil && errors.Is(context.Cause(ctx), errTeamTimeout) {
				return fmt.Errorf("mooncake: not activated within %s: %w", t.Timeout(), err)
			}
			return err
		}
	}
}

// awaitWord returns nil if this rank is active. One that has been fenced waits for the log to say why.
func (t *Team) awaitWord(ctx context.Context) error {
	if t.Confirm() == nil {
		return nil
	}
	return t.node.await(ctx, func() (bool, error) { return false, t.Err() })
}

var errOutAgain = errors.New("evicted while waiting to join")

func (t *Team) stand(ctx context.Context) error {
	n := t.node
	n.mu.Lock()
	err := t.renumber()
	c := &candidacy{seat: roster.Seat{Rank: t.rank, Member: n.self, Team: t.id}, pause: firstAskPause}
	if err == nil {
		t.candidacy = c
	}
	n.mu.Unlock()
	for seated := false; err == nil && !seated; {
		round, cancel := context.WithTimeout(ctx, c.pause)
		_ = n.await(round, func() (bool, error) {
			if seated = t.candidacy != c; !seated {
				err = t.campaign(c)
			}
			return seated || err != nil, nil
		})
		cancel()
		if ended := ctx.Err(); ended != nil && err == nil {
			err = cmp.Or(t.Failure(), fmt.Errorf("mooncake: waiting for a member to activate this rank: %w", ended))
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if t.candidacy != c && t.id == c.seat.Team {
		return t.Failure()
	}
	t.resign("it stopped waiting to join")
	t.candidacy = nil
	return cmp.Or(t.renumber(), err)
}

// campaign takes a candidate's next step.
func (t *Team) campaign(c *candidacy) error {
	n := t.node
	if n.self != c.seat.Member {
		return errOutAgain
	}
	if c.answers == nil && now() >= c.due {
		c.round, c.notes, c.asked, c.answers = c.round+1, t.notes, nil, map[membership.Member]answer{}
		question := &ask{Name: t.config.Name, Kind: t.config.Kind, Round: c.round, Candidate: t.candidate(0)}
		for _, member := range n.residents {
			if member != n.self {
				c.asked = append(c.asked, member)
				n.tell(member, message{Ask: question}, nil)
			}
		}
	}
	unanswered := func(member membership.Member) bool {
		_, answered := c.answers[member]
		return !answered && n.present(member)
	}
	if c.answers == nil || slices.ContainsFunc(c.asked, unanswered) {
		return nil
	}
	answers := c.answers
	c.answers, c.due, c.pause = nil, now()+c.pause, min(2*c.pause, longestAskPause)
	held, known, polls := false, true, 0
	for _, a := range answers {
		if a.Refusal != "" {
			return fault.Argument("cannot join group %q: %s", t.config.Name, a.Refusal)
		}
		held, known, polls = held || a.Holds, known && (a.Knows || !a.Holds), max(polls, a.Polls)
	}
	switch {
	case !known:
		ready := t.candidate(polls + 1)
		// The members hold their polls for this, and it may lose to another note.
		c.due, c.pause = now()+firstAskPause, firstAskPause
		t.post(roster.Note{Ready: &ready})
	case !held && c.notes == t.notes:
		if founders := t.cofounders(answers); founders != nil {
			t.post(roster.Founding(roster.NewState(t.roster.Capacity, t.roster.KeepLost, t.roster.JobRanks), founders))
		}
	}
	return nil
}

func (t *Team) candidate(readyFrom int) roster.Candidate {
	return roster.Candidate{Seat: t.candidacy.seat, JobRanks: t.roster.JobRanks, ReadyFrom: readyFrom}
}

// cofounders returns the candidates, if all of the team's ranks that are there wait and this is the lowest.
func (t *Team) cofounders(answers map[membership.Member]answer) (seats []roster.Seat) {
	for rank, jobRank := range t.roster.JobRanks {
		member, present := t.node.residents[jobRank]
		switch waiting := answers[member].Waiting; {
		case rank == t.rank:
			seats = append(seats, t.candidacy.seat)
		case present && waiting != nil && rank > t.rank:
			seats = append(seats, *waiting)
		case present || t.node.linkTo(jobRank) != nil:
			return nil
		}
	}
	return seats
}

// enter takes the seat, if the change gives this candidate one.
func (t *Team) enter(change *roster.Change, index uint64) {
	r := roster.Join(t.candidacy.seat, change, index, t.node.present, &t.mask)
	if r == nil {
		return
	}
	t.candidacy, t.local, t.unfenced = nil, false, nil
	t.dropGifts(nil)
	t.sit(r)
}

// welcome follows a seat's activation.
func (t *Team) welcome(seat roster.Seat) {
	t.fenceDismissed()
	delete(t.holds, seat.Rank)
	for _, other := range t.node.named[t.config.Name] {
		if other != t && other.seated {
			other.roster.Left(seat.Member, seat.Team, "it joined another group of this name")
		}
	}
	if seat.Rank != t.rank {
		t.offerAll(seat)
		return
	}
	for _, peer := range t.roster.Seats {
		if peer.Since != seat.Since {
			t.offerAll(peer)
		}
	}
}
