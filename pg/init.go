package pg

import (
	"cmp"
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/mooncake-go/mooncake/internal/collective"
	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/logging"
	"github.com/mooncake-go/mooncake/internal/node"
	"github.com/mooncake-go/mooncake/rendezvous"
)

const (
	// MaxRanks is the most ranks that a group can have.
	MaxRanks = node.MaxRanks
	// MaxBytes is the most that one rank can give to or take from another in a call.
	MaxBytes = collective.MaxBytes
	// DefaultTimeout is how long a live rank is waited for, unless a group says otherwise.
	DefaultTimeout = 10 * time.Minute
)

// Config describes one rank's part in a job.
type Config struct {
	Rank, Size int
	// Store is where the ranks find each other. It is used only until Init returns.
	Store rendezvous.Store
	// Timeout is how long a live rank is waited for. The default is DefaultTimeout.
	Timeout time.Duration
	// Logger gets the library's messages. The default prints warnings, or as MOONCAKE_LOG_LEVEL says.
	Logger *zap.Logger
}

// Init returns the group of all ranks, once each of them has called it.
func Init(ctx context.Context, config Config) (*Group, error) {
	if config.Size < 1 || config.Size > MaxRanks {
		return nil, fault.Argument("a group has 1 to %d ranks, not %d", MaxRanks, config.Size)
	}
	if config.Rank < 0 || config.Rank >= config.Size {
		return nil, fault.Argument("rank %d is outside a group of %d ranks", config.Rank, config.Size)
	}
	n, err := NewNode(config.Rank, config.Logger)
	if err != nil {
		return nil, err
	}
	defer n.Close()
	ranks := make([]int, config.Size)
	for rank := range ranks {
		ranks[rank] = rank
	}
	return n.NewGroup(ctx, GroupConfig{Name: "world", Ranks: ranks, Store: config.Store, Timeout: config.Timeout})
}

// InitFromEnv is Init for a process that torchrun started, or that has the same variables:
// RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. See rendezvous.FromEnv.
func InitFromEnv(ctx context.Context) (*Group, error) {
	ctx, cancel := context.WithTimeout(ctx, DefaultTimeout)
	defer cancel()
	launch, err := rendezvous.FromEnv(ctx)
	if err != nil {
		return nil, err
	}
	world, err := Init(ctx, Config{Rank: launch.Rank, Size: launch.Size, Store: launch.Store})
	if err != nil {
		return nil, errors.Join(err, launch.Close())
	}
	// The store has done its job, however it ends.
	_ = launch.Close()
	return world, nil
}

// Node is a process's links to its peers, which all of its groups share. Init makes one. Make one
// yourself for groups in a job whose ranks are not all in any group.
type Node struct{ node *node.Node }

// NewNode starts the node of the process with that rank in the job. The logger may be nil.
func NewNode(rank int, logger *zap.Logger) (_ *Node, err error) {
	if logger == nil {
		if logger, err = logging.FromEnv(); err != nil {
			return nil, err
		}
	}
	n, err := node.New(rank, logger)
	if err != nil {
		return nil, err
	}
	return &Node{n}, nil
}

// Close is called once. The links close when the node's groups have been closed too.
func (n *Node) Close() { n.node.Release() }

// GroupConfig describes a group. Its members give the same name and ranks.
type GroupConfig struct {
	Name string
	// Ranks holds the members' ranks in the job, in the order of their ranks in the group.
	Ranks []int
	// Store is needed only between members that have not been in a group together.
	Store rendezvous.Store
	// Timeout is how long a live rank is waited for. The default is DefaultTimeout.
	Timeout time.Duration
	// OneKind promises that the ranks make each call on the same kind of handle, host or GPU, whatever
	// memory it is given. Without it, memory of the other kind makes the group unusable: there is no
	// telling on which kind the peers are waiting.
	OneKind bool
}

// NewGroup returns once each member has called it. Other ranks take no part.
func (n *Node) NewGroup(ctx context.Context, config GroupConfig) (*Group, error) {
	team, err := n.node.NewTeam(ctx, node.TeamConfig{
		Name: config.Name, Ranks: config.Ranks, Kind: "group", Store: config.Store,
		Timeout: cmp.Or(config.Timeout, DefaultTimeout),
	})
	if err != nil {
		return nil, err
	}
	return open(ctx, team, config.OneKind)
}

// NewGroup returns a group of some of g's ranks, in the given order, once each of them has called
// it. Other ranks take no part. It has g's timeout and links, and may outlive g.
func (g *Group) NewGroup(ctx context.Context, name string, ranks []int) (*Group, error) {
	config := GroupConfig{Name: g.team.Name() + "/" + name, Timeout: g.Timeout(), OneKind: g.oneKind}
	for _, rank := range ranks {
		if rank < 0 || rank >= g.Size() {
			return nil, fault.Argument("new group: there is no rank %d in a group of %d ranks", rank, g.Size())
		}
		config.Ranks = append(config.Ranks, g.team.JobRank(rank))
	}
	return (&Node{g.team.Node()}).NewGroup(ctx, config)
}
