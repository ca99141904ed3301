package node

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/mooncake-go/mooncake/internal/fault"
)

const maxNameBytes = 1024

// TeamConfig describes a team. Every member gives the same name, ranks and kind.
type TeamConfig struct {
	Name string
	// Ranks holds the members' ranks in the job, in the order of their ranks in the team.
	Ranks []int
	// Kind says what the team is for, in words that finish "rank 1 made ...".
	Kind    string
	Timeout time.Duration
	// Store may be nil where the members are already linked.
	Store Store

	parent *Team
}

// Team is a set of ranks that work together. Its methods take and return ranks within the team.
type Team struct {
	node     *Node
	parent   *Team
	id       uint64
	name     string
	rank     int
	jobRanks []int
	view     View
	timeout  atomic.Int64
	failure  atomic.Pointer[error]
	givenUp  atomic.Pointer[error]
	absent   []atomic.Pointer[error]

	// Guarded by the node's mu.
	peers    []peer
	offers   map[offerKey][]Offer
	watchers map[*func()]struct{}
}

// View says who takes part in a team's calls. The data planes read it anew for each call.
type View struct {
	// Attempt is carried by every signal, so that none from an earlier view counts in this one.
	Attempt uint16
	// Members and Others are ascending; Others leaves out this rank.
	Members, Others []int
}

type peer struct {
	link *link
	team uint64
}

// hello opens a team. Hellos of one name are matched in the order in which they were sent.
type hello struct {
	Name  string
	Team  uint64
	Shape string
}

// NewTeam returns once every member has called it. Teams of one name must be made in the same
// order on all of their members.
func (n *Node) NewTeam(ctx context.Context, config TeamConfig) (*Team, error) {
	t, err := n.register(config)
	if err != nil {
		return nil, err
	}
	ctx, cancel := t.bounded(ctx)
	defer cancel()
	if err = n.connect(ctx, t, config.Store); err == nil {
		err = t.greet(ctx, config.Kind)
	}
	if err != nil {
		_ = t.Abandon(err)
		t.Close()
		return nil, err
	}
	n.log.Debug("made a group", zap.String("name", t.name), zap.Ints("ranks", t.jobRanks))
	return t, nil
}

func (n *Node) register(config TeamConfig) (*Team, error) {
	size, rank := len(config.Ranks), slices.Index(config.Ranks, n.rank)
	sorted := slices.Compact(slices.Sorted(slices.Values(config.Ranks)))
	switch {
	case size > MaxRanks:
		return nil, fault.Argument("a group has at most %d ranks, not %d", MaxRanks, size)
	case rank < 0:
		return nil, fault.Argument("rank %d is not among the group's ranks %v", n.rank, config.Ranks)
	case len(sorted) != size || sorted[0] < 0:
		return nil, fault.Argument("the group's ranks %v repeat or are negative", config.Ranks)
	case len(config.Name) > maxNameBytes:
		return nil, fault.Argument("a group's name has at most %d bytes, not %d", maxNameBytes, len(config.Name))
	case config.Timeout <= 0:
		return nil, fault.Argument("a group's timeout must be positive, not %s", config.Timeout)
	}
	t := &Team{
		node: n, parent: config.parent, name: config.Name, rank: rank, jobRanks: slices.Clone(config.Ranks),
		absent: make([]atomic.Pointer[error], size), peers: make([]peer, size),
		offers: map[offerKey][]Offer{}, watchers: map[*func()]struct{}{},
	}
	t.SetTimeout(config.Timeout)
	for member := range size {
		t.view.Members = append(t.view.Members, member)
	}
	t.view.Others = slices.Delete(slices.Clone(t.view.Members), rank, rank+1)
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.holders == 0 {
		return nil, fault.ErrClosed
	}
	n.holders++
	n.lastTeam++
	t.id = n.lastTeam
	n.teams[t.id] = t
	for _, l := range n.links {
		if l.ended {
			t.markAbsent(l.rank, processEnded)
		}
	}
	return t, nil
}

// greet swaps team numbers with every peer, and checks that all mean the same team.
func (t *Team) greet(ctx context.Context, kind string) error {
	n := t.node
	ranks := fmt.Sprint(t.jobRanks)
	if len(ranks) > 100 {
		ranks = fmt.Sprintf("%s...] (%x)", ranks[:100], sha256.Sum256([]byte(ranks)))
	}
	mine := hello{Name: t.name, Team: t.id, Shape: fmt.Sprintf("made %s %q over ranks %s", kind, t.name, ranks)}
	n.mu.Lock()
	for _, other := range t.view.Others {
		t.peers[other].link = n.links[t.jobRanks[other]]
	}
	n.mu.Unlock()
	for _, other := range t.view.Others {
		n.post(t.peers[other].link, message{Hello: &mine}, nil)
	}
	var mismatch error
	for _, other := range t.view.Others {
		l := t.peers[other].link
		err := n.await(ctx, func() (bool, error) {
			theirs, ok := shift(l.hellos, t.name)
			if !ok {
				return false, t.lostLink()
			}
			t.peers[other].team = theirs.Team
			if theirs.Shape != mine.Shape && mismatch == nil {
				mismatch = &fault.MismatchError{Ranks: [2]int{t.rank, other}, Calls: [2]string{mine.Shape, theirs.Shape}}
			}
			return true, nil
		})
		if err != nil {
			return t.blame(ctx, other, err)
		}
	}
	return mismatch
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

var errTeamTimeout = errors.New("the team's timeout passed")

func (t *Team) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	inner, cancel := context.WithTimeoutCause(ctx, t.Timeout(), errTeamTimeout)
	return askingContext{inner, ctx}, cancel
}

// askingContext still asks its parent for Err, which a derived context would only hear of by Done.
type askingContext struct {
	context.Context
	parent context.Context
}

func (c askingContext) Err() error {
	if err := c.parent.Err(); err != nil {
		return err
	}
	return c.Context.Err()
}

// blame names the rank that was waited for, if err came from the team's own timeout.
func (t *Team) blame(ctx context.Context, rank int, err error) error {
	if errors.Is(context.Cause(ctx), errTeamTimeout) {
		return &fault.TimeoutError{Ranks: []int{rank}, After: t.Timeout()}
	}
	return err
}

// Fork makes another team of the same members, which fails and closes on its own.
func (t *Team) Fork(ctx context.Context, kind string) (*Team, error) {
	return t.node.NewTeam(ctx, TeamConfig{Name: t.name + "+", Ranks: t.jobRanks, Kind: kind, Timeout: t.Timeout(), parent: t})
}

// Abort abandons the team and its forks, also if the team itself has already failed.
func (t *Team) Abort() {
	t.node.mu.Lock()
	teams := slices.Collect(maps.Values(t.node.teams))
	t.node.mu.Unlock()
	_ = t.Abandon(fault.ErrAborted)
	for _, team := range teams {
		if team.parent == t {
			team.Abort()
		}
	}
}

// Node returns the node that the team belongs to.
func (t *Team) Node() *Node { return t.node }

// Name returns the team's name.
func (t *Team) Name() string { return t.name }

// Rank returns this process's rank in the team.
func (t *Team) Rank() int { return t.rank }

// Size returns the number of ranks.
func (t *Team) Size() int { return len(t.jobRanks) }

// JobRank returns the rank in the job of a rank in the team.
func (t *Team) JobRank(rank int) int { return t.jobRanks[rank] }

// View returns who takes part in calls.
func (t *Team) View() *View { return &t.view }

// Timeout returns how long a live rank is waited for.
func (t *Team) Timeout() time.Duration { return time.Duration(t.timeout.Load()) }

// SetTimeout changes the timeout, also for waits that have begun.
func (t *Team) SetTimeout(timeout time.Duration) {
	t.timeout.Store(int64(timeout))
	t.node.mu.Lock()
	defer t.node.mu.Unlock()
	t.alert()
}

// Close leaves the team and lets go of its node. It is called once.
func (t *Team) Close() {
	_ = t.Abandon(fault.ErrClosed)
	n := t.node
	n.mu.Lock()
	delete(n.teams, t.id)
	for _, queue := range t.offers {
		for _, offer := range queue {
			_ = offer.File.Close()
		}
	}
	clear(t.offers)
	n.mu.Unlock()
	n.Release()
}
