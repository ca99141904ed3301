package node

import (
	"context"
	"fmt"
	"time"

	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/roster"
)

// longestHold bounds how long a poll waits for a candidate that has asked and then stands still.
const longestHold = time.Second

// ask is a candidate's question to each member of the job.
type ask struct {
	Name, Kind string
	Round      uint64
	Candidate  roster.Candidate
}

type answer struct {
	// Team and Round are the asker's.
	Team, Round uint64
	// Holds says that the sender is active in the team, and Knows that its log has the candidate.
	Holds, Knows bool `json:",omitempty"`
	// Polls is how often its user has polled the candidate's rank.
	Polls   int    `json:",omitempty"`
	Refusal string `json:",omitempty"`
	// Waiting is set if the sender is a candidate too.
	Waiting *roster.Seat `json:",omitempty"`
}

// hold keeps the count of polls that a candidate was told from growing, until the log has what it made of it.
type hold struct {
	candidate roster.Seat
	until     time.Duration
}

func (n *Node) answerAsk(l *link, question ask) {
	seat := question.Candidate.Seat
	a := answer{Team: seat.Team, Round: question.Round, Knows: true}
	var refusal string
	for _, t := range n.named[question.Name] {
		switch {
		case t.candidacy != nil && t.roster.Extends(question.Candidate.JobRanks):
			a.Waiting = &t.candidacy.seat
		case !t.seated || !t.roster.Extends(question.Candidate.JobRanks):
		case seat.Rank >= t.roster.Capacity:
			refusal = fmt.Sprintf("it has room for %d ranks, and so none for rank %d", t.roster.Capacity, seat.Rank)
		case question.Kind != t.config.Kind:
			refusal = fmt.Sprintf("this rank made %s, but rank %d made %s", question.Kind, t.rank, t.config.Kind)
		default:
			a.Holds, a.Polls = true, max(a.Polls, t.roster.Polls(seat.Rank))
			if !t.roster.Knows(seat) {
				a.Knows, t.holds[seat.Rank] = false, hold{seat, now() + longestHold}
			}
		}
	}
	if !a.Holds {
		a.Refusal = refusal
	}
	n.tell(l.member, message{Answer: &a}, nil)
}

func (n *Node) answered(l *link, a answer) {
	if t := n.teams[a.Team]; t != nil && t.candidacy != nil && t.candidacy.round == a.Round && t.candidacy.answers != nil {
		t.candidacy.answers[l.member] = a
	}
}

// Reachable returns how many ranks are active by the log, or wait to be activated. It counts as no poll.
func (t *Team) Reachable() (count int) {
	t.node.mu.Lock()
	defer t.node.mu.Unlock()
	for rank := range t.roster.Capacity {
		if t.roster.Active(rank) || t.roster.Waits(rank) {
			count++
		}
	}
	return count
}

// Poll reports for each rank whether it is active or waits to be activated. Members that poll in step
// get the same answers in the same step.
func (t *Team) Poll(ctx context.Context, ranks []int) (ready []bool, err error) {
	for _, rank := range ranks {
		if capacity := t.Seating().Capacity; rank < 0 || rank >= capacity {
			return nil, fault.Argument("there is no rank %d in a group with room for %d", rank, capacity)
		}
	}
	err = t.node.await(ctx, func() (bool, error) {
		if err := t.Err(); err != nil {
			return true, err
		}
		for _, rank := range ranks {
			if h, held := t.holds[rank]; held && now() < h.until && t.node.present(h.candidate.Member) && !t.roster.Knows(h.candidate) {
				return false, nil
			}
		}
		ready = make([]bool, len(ranks))
		for i, rank := range ranks {
			ready[i] = t.roster.Poll(rank)
		}
		return true, nil
	})
	return ready, err
}
