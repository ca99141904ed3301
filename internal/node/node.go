// Package node is the control plane. One Node per process owns a link to each peer process and
// learns of their deaths. A Team is a named set of ranks that uses those links to pass windows.
package node

import (
	"crypto/rand"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/layout"
	"github.com/mooncake-go/mooncake/internal/memfd"
)

// MaxRanks is the most ranks that a team can have.
const MaxRanks = layout.MaxRanks

// patrolInterval bounds how long a death goes unseen when no socket reports it.
const patrolInterval = 100 * time.Millisecond

// Node is one process's end of a job. It lives until its maker and all of its teams have let it go.
type Node struct {
	rank     int
	log      *zap.Logger
	card     card
	listener *net.UnixListener
	life     memfd.Segment
	lifeFile *os.File
	endLife  func()
	closing  chan struct{}
	workers  sync.WaitGroup

	// connecting is a lock that can be waited for under a context. Its holder may add links.
	connecting chan struct{}

	mu       sync.Mutex
	holders  int
	links    map[int]*link
	expected map[int]bool
	teams    map[uint64]*Team
	lastTeam uint64
	patrols  map[*func()]struct{}
	// changed is closed and replaced whenever a link is made or ends, or a message arrives.
	changed chan struct{}
}

// New starts the node of the process with the given rank in the job.
func New(rank int, log *zap.Logger) (*Node, error) {
	if rank < 0 {
		return nil, fault.Argument("rank %d is negative", rank)
	}
	host, err := hostIdentity()
	if err != nil {
		return nil, err
	}
	n := &Node{
		rank: rank, log: log.With(zap.Int("rank", rank)),
		card:    card{Host: host, Socket: "@mooncake-" + rand.Text(), Key: rand.Text()},
		closing: make(chan struct{}), connecting: make(chan struct{}, 1), changed: make(chan struct{}),
		holders: 1, links: map[int]*link{}, expected: map[int]bool{}, teams: map[uint64]*Team{},
		patrols: map[*func()]struct{}{},
	}
	if n.life, n.lifeFile, err = memfd.Create(memfd.LifeBytes); err != nil {
		return nil, err
	}
	if n.endLife, err = memfd.At[memfd.Life](n.life, 0).Hold(); err == nil {
		if n.listener, err = net.ListenUnix(network, &net.UnixAddr{Name: n.card.Socket}); err != nil {
			n.endLife()
		}
	}
	if err != nil {
		n.life.Unmap()
		_ = n.lifeFile.Close()
		return nil, fmt.Errorf("mooncake: starting a node: %w", err)
	}
	n.workers.Go(n.accept)
	n.workers.Go(n.patrol)
	return n, nil
}

// Rank returns the process's rank in the job.
func (n *Node) Rank() int { return n.rank }

// Release drops one hold on the node. The last one closes its links.
func (n *Node) Release() {
	n.mu.Lock()
	n.holders--
	last := n.holders == 0
	links := slices.Collect(maps.Values(n.links))
	n.mu.Unlock()
	if !last {
		return
	}
	close(n.closing)
	_ = n.listener.Close()
	for _, l := range links {
		_ = l.conn.Close()
	}
	n.workers.Wait()
	for _, l := range links {
		l.discard()
	}
	n.endLife()
	n.life.Unmap()
	_ = n.lifeFile.Close()
}

func (n *Node) patrol() {
	ticker := time.NewTicker(patrolInterval)
	defer ticker.Stop()
	var checks []*func()
	for {
		select {
		case <-n.closing:
			return
		case <-ticker.C:
		}
		n.mu.Lock()
		for _, l := range n.links {
			if !l.ended && memfd.At[memfd.Life](l.life, 0).Ended() {
				// The reader still delivers what the peer sent before it ended.
				_ = l.conn.CloseRead()
			}
		}
		checks = checks[:0]
		for check := range n.patrols {
			checks = append(checks, check)
		}
		n.mu.Unlock()
		for _, check := range checks {
			(*check)()
		}
	}
}

// announce wakes everything in await. The caller holds mu.
func (n *Node) announce() {
	close(n.changed)
	n.changed = make(chan struct{})
}
