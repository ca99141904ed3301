package node

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/task"
)

// Store is what a node needs from a key-value store. It is only called on the goroutine that
// makes a team.
type Store interface {
	Set(ctx context.Context, key string, value []byte) error
	Get(ctx context.Context, key string) ([]byte, error)
}

const (
	network       = "unixpacket"
	longestRedial = 50 * time.Millisecond
	// maxHandshakes bounds the connections that have not yet proved themselves.
	maxHandshakes = 64
)

// card is what a node publishes in the store so that its peers can reach it.
type card struct {
	Host   string
	Socket string
	Key    string
}

// hostIdentity is equal for processes that can reach each other's abstract sockets.
func hostIdentity() (string, error) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return "", fmt.Errorf("mooncake: identifying this host: %w", err)
	}
	namespace, err := os.Readlink("/proc/thread-self/ns/net")
	if err != nil {
		return "", fmt.Errorf("mooncake: identifying this host: %w", err)
	}
	return strings.TrimSpace(string(boot)) + " " + namespace, nil
}

// connect links the node to each rank of t that it has no link to. The higher rank dials.
func (n *Node) connect(ctx context.Context, t *Team, store Store) error {
	select {
	case n.connecting <- struct{}{}:
		defer func() { <-n.connecting }()
	case <-ctx.Done():
		return ctx.Err()
	}
	var missing []int
	n.mu.Lock()
	for slot, rank := range t.jobRanks {
		if rank != n.rank && n.links[rank] == nil {
			missing = append(missing, slot)
			n.expected[rank] = rank > n.rank
		}
	}
	n.mu.Unlock()
	defer func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		clear(n.expected)
	}()
	if len(missing) == 0 {
		return nil
	}
	if store == nil {
		return fault.Argument("group %q needs a store: rank %d is not linked yet", t.name, t.jobRanks[missing[0]])
	}
	published, _ := json.Marshal(n.card)
	if err := store.Set(ctx, cardKey(t.name, n.rank), published); err != nil {
		return fmt.Errorf("mooncake: publishing this rank's address: %w", err)
	}
	for _, slot := range missing {
		if err := n.reach(ctx, t, store, slot); err != nil {
			return t.blame(ctx, slot, err)
		}
	}
	for _, slot := range missing {
		if err := n.await(ctx, func() (bool, error) { return n.links[t.jobRanks[slot]] != nil, t.lostLink() }); err != nil {
			return t.blame(ctx, slot, err)
		}
	}
	return nil
}

func cardKey(team string, rank int) string { return fmt.Sprintf("mooncake/%s/node/%d", team, rank) }

// reach reads a peer's card, and dials it if that falls to this rank. A store may still hold the
// card of an earlier run, whose node is gone or refuses us, so a failed dial reads the card again.
func (n *Node) reach(ctx context.Context, t *Team, store Store, slot int) error {
	rank := t.jobRanks[slot]
	for pause := time.Millisecond; ; pause = min(2*pause, longestRedial) {
		published, err := store.Get(ctx, cardKey(t.name, rank))
		if err != nil {
			return fmt.Errorf("mooncake: reading the address of rank %d from the store: %w", rank, err)
		}
		var peer card
		if err := json.Unmarshal(published, &peer); err != nil {
			return fmt.Errorf("mooncake: the store's address of rank %d is damaged: %w", rank, err)
		}
		if peer.Host != n.card.Host {
			return fmt.Errorf("mooncake: rank %d is on another host or in another network namespace, "+
				"and only ranks that share memory are supported", rank)
		}
		if rank > n.rank {
			return nil
		}
		if err = n.dial(peer, rank); err == nil || errors.Is(err, errWrongKey) {
			return err
		}
		n.log.Debug("dial failed", zap.Int("peer", rank), zap.Error(err))
		time.Sleep(pause)
		if ctx.Err() != nil {
			return fmt.Errorf("mooncake: dialling rank %d (%s): %w", rank, err.Error(), ctx.Err())
		}
	}
}

func (n *Node) accept() {
	slots := make(chan struct{}, maxHandshakes)
	for {
		conn, err := n.listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			n.log.Warn("accepting a peer failed", zap.Error(err))
			time.Sleep(time.Second)
			continue
		}
		slots <- struct{}{}
		n.workers.Go(func() {
			defer func() { <-slots }()
			if err := n.admit(conn); err != nil {
				n.log.Debug("refused a connection", zap.Error(err))
			}
		})
	}
}

// await runs check under mu, again after each change, until it is done or fails.
func (n *Node) await(ctx context.Context, check func() (done bool, err error)) error {
	for began := time.Now(); ; {
		n.mu.Lock()
		done, err := check()
		changed := n.changed
		n.mu.Unlock()
		if done {
			return nil
		}
		if err != nil {
			return err
		}
		select {
		case <-changed:
			continue
		case <-ctx.Done():
		case <-time.After(task.Nap(time.Since(began))):
		}
		if err := ctx.Err(); err != nil {
			return err
		}
	}
}
