package node

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"

	"go.uber.org/zap"

	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/membership"
	"github.com/mooncake-go/mooncake/internal/roster"
)

// hello opens a team. Hellos of one name are matched in the order in which they were sent.
type hello struct {
	Name  string
	Team  uint64
	Shape string
}

// NewTeam returns once every live founder has called it, or for an extension at once. Teams of one
// name must be made in the same order on all of their members. If a node's first team fails, so has the node.
func (n *Node) NewTeam(ctx context.Context, config TeamConfig) (*Team, error) {
	t, err := n.register(config)
	if err != nil {
		return nil, err
	}
	ctx, cancel := t.bounded(ctx)
	defer cancel()
	if err = n.originate(ctx, t); err == nil {
		err = t.found(ctx)
	}
	if err != nil {
		_ = t.Abandon(err)
		t.Close()
		return nil, err
	}
	n.log.Debug("made a group", zap.String("name", config.Name), zap.Ints("ranks", config.Ranks))
	return t, nil
}

// Fork makes another team of the ranks that this one's user sees, which fails, changes and closes on
// its own. The fork of a team that has not joined is an extension too.
func (t *Team) Fork(ctx context.Context, kind string) (*Team, error) {
	s := t.Seating()
	return t.node.NewTeam(ctx, TeamConfig{
		Name: t.config.Name + "+", Ranks: s.JobRanks[:s.Size], Capacity: s.Capacity, Extension: s.Local,
		Kind: kind, Timeout: t.Timeout(), Parent: t, forked: true,
	})
}

// originate has the node's first team say what its job is.
func (n *Node) originate(ctx context.Context, t *Team) error {
	n.mu.Lock()
	first := n.origin == nil
	if first {
		n.origin = &t.config
		for _, rank := range t.config.Ranks {
			if n.covered[rank] = true; !t.config.Extension {
				n.expected[rank] = rank > n.rank
			}
		}
	}
	n.mu.Unlock()
	if first && !t.config.Extension {
		return n.found(ctx, t)
	}
	return n.await(ctx, func() (bool, error) { return len(n.expected) == 0, nil })
}

func (t *Team) found(ctx context.Context) error {
	n, config := t.node, &t.config
	mine := hello{Name: config.Name, Team: t.id, Shape: config.shape()}
	seats, gone := make([]roster.Seat, len(config.Ranks)), map[int]string{}
	n.mu.Lock()
	seats[t.rank] = roster.Seat{Rank: t.rank, Member: n.self, Team: t.id}
	err := t.greet(mine)
	n.mu.Unlock()
	if err != nil {
		return err
	}
	var mismatch error
	for rank, l := range t.founders {
		if rank == t.rank {
			continue
		}
		err := n.await(ctx, func() (bool, error) {
			if l != nil {
				theirs, greeted := shift(l.hellos, config.Name)
				if greeted {
					seats[rank], t.founders[rank] = roster.Seat{Rank: rank, Member: l.member, Team: theirs.Team}, nil
					t.greeted = append(t.greeted, l)
				}
				if greeted && theirs.Shape != mine.Shape && mismatch == nil {
					mismatch = &fault.MismatchError{Ranks: [2]int{t.rank, rank}, Calls: [2]string{mine.Shape, theirs.Shape}}
				}
				if greeted || !l.closed || n.present(l.member) {
					return greeted, t.Err()
				}
			}
			seats[rank] = roster.Seat{Rank: rank, Member: membership.Member{Rank: config.Ranks[rank]}}
			gone[rank] = "it was gone when the group was made"
			return true, t.Err()
		})
		if err != nil {
			return t.blame(ctx, rank, err)
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := cmp.Or(mismatch, t.Err()); err != nil {
		return err
	}
	if config.Extension {
		seats = seats[t.rank:][:1]
	}
	t.founders, t.greeted, t.local = nil, nil, config.Extension
	t.sit(roster.Found(t.newState(), seats, gone, t.rank, &t.mask))
	return nil
}

func (t *Team) newState() *roster.State {
	return roster.NewState(t.config.Capacity, t.config.KeepLost, t.config.Ranks)
}

func (config *TeamConfig) shape() string {
	ranks := fmt.Sprint(config.Ranks)
	if len(ranks) > 100 {
		ranks = fmt.Sprintf("%s...] (%x)", ranks[:100], sha256.Sum256([]byte(ranks)))
	}
	shape := fmt.Sprintf("made %s %q over ranks %s", config.Kind, config.Name, ranks)
	if config.Capacity > len(config.Ranks) {
		shape += fmt.Sprintf(", with room for %d", config.Capacity)
	}
	if config.KeepLost {
		shape += ", which keeps lost ranks active"
	}
	return shape
}

// greet sends the hello to each founder that is there.
func (t *Team) greet(mine hello) error {
	n, config := t.node, &t.config
	switch {
	case config.Extension:
		return nil
	case config.Parent != nil && config.Parent.Err() != nil:
		return config.Parent.Err()
	case len(config.Ranks) > 1 && !n.resident():
		return &fault.InactiveError{Cause: "it is not in the job, and must join one of its groups first"}
	}
	// What the log said before now is in the choice of founders.
	t.founders, t.backlog = make([]*link, len(config.Ranks)), nil
	for rank, jobRank := range config.Ranks {
		if member, present := n.residents[jobRank]; present && rank != t.rank && t.expects(member) {
			t.founders[rank] = n.links[member.ID]
			n.tell(member, message{Hello: &mine}, nil)
		}
	}
	return nil
}

// expects reports whether a member of the job can be making this team. A joiner that waits for its
// first seat cannot.
func (t *Team) expects(member membership.Member) bool {
	if parent := t.config.Parent; parent != nil {
		rank := slices.Index(parent.roster.JobRanks, member.Rank)
		return parent.roster.Seats[rank].Member == member && parent.roster.Active(rank)
	}
	listed := false
	for _, other := range t.node.teams {
		if !other.seated {
			continue
		}
		rank := slices.Index(other.roster.JobRanks, member.Rank)
		if listed = listed || rank >= 0; other.roster.Seats[rank].Member == member {
			return true
		}
	}
	return !listed
}

// shift takes the first value from a queue in a map, and leaves no empty queue behind.
func shift[K comparable, V any](queues map[K][]V, key K) (first V, ok bool) {
	queue := queues[key]
	if len(queue) == 0 {
		return first, false
	}
	if queues[key] = queue[1:]; len(queue) == 1 {
		delete(queues, key)
	}
	return queue[0], true
}
