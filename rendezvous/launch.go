package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"
	"time"
)

// lingerTimeout bounds how long a hosting rank that has finished keeps the store up for its peers.
const lingerTimeout = 5 * time.Second

// Launch is this process's place in a job.
type Launch struct {
	// Rank is this process's number, from 0 to Size-1.
	Rank int
	// Size is the number of processes in the job.
	Size int
	// LocalRank is this process's number on its host.
	LocalRank int
	// Store is shared by all ranks, and is valid until Close.
	Store Store

	client *Client
	server *Server // nil unless this rank hosts the store
	linger sync.Once
}

// FromEnv joins the job that these variables describe, as torchrun sets them:
//
//	RANK, WORLD_SIZE              this process's number, and the number of processes
//	LOCAL_RANK                    its number on this host; RANK if unset
//	MASTER_ADDR, MASTER_PORT      where the store listens
//	TORCHELASTIC_USE_AGENT_STORE  true if the store runs outside the ranks
//	TORCHELASTIC_RESTART_COUNT    with such a store, keeps keys under "attempt_<count>/"
//
// Without an outside store, rank 0 hosts one on MASTER_ADDR only, and returns when every rank has
// connected. Any of the ranks may be a PyTorch process. FromEnv waits until ctx ends.
func FromEnv(ctx context.Context) (*Launch, error) {
	s, err := readSettings(os.Getenv)
	if err != nil {
		return nil, fmt.Errorf("rendezvous: %w", err)
	}
	return launch(ctx, s)
}

func launch(ctx context.Context, s settings) (*Launch, error) {
	l := &Launch{Rank: s.rank, Size: s.size, LocalRank: s.localRank}
	if err := l.connect(ctx, s); err != nil {
		_ = l.release()
		return nil, err
	}
	l.Store = l.client
	if s.useAgentStore { // it outlives the ranks, and still holds the keys of earlier attempts
		l.Store = WithPrefix(l.client, "attempt_"+strconv.Itoa(s.restartCount))
	}
	return l, nil
}

func (l *Launch) connect(ctx context.Context, s settings) (err error) {
	if s.rank == 0 && !s.useAgentStore {
		if l.server, err = Listen(s.address); err != nil {
			return fmt.Errorf("%w (rank 0 hosts the store on MASTER_ADDR and MASTER_PORT)", err)
		}
	}
	if l.client, err = Dial(ctx, s.address); err != nil {
		return fmt.Errorf("%w (check MASTER_ADDR and MASTER_PORT)", err)
	}
	join := request{query: queryAdd, keys: []string{joinCountKey}, number: 1}
	if _, err = ask(ctx, l.client, "add to", join, exchangeNumber); err != nil || l.server == nil {
		return err
	}
	return l.awaitPeers(ctx)
}

// awaitPeers keeps a quick rank 0 from taking the store away before a slow rank has found it.
func (l *Launch) awaitPeers(ctx context.Context) error {
	table := l.server.table
	w := table.awaitCount(joinCountKey, int64(l.Size))
	defer table.withdraw(w, false)
	select {
	case <-w.released:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("rendezvous: %s of %d ranks (WORLD_SIZE) reached the store at %s: %w",
			table.get([]string{joinCountKey})[0], l.Size, l.server.Addr(), ctx.Err())
	}
}

// Close disconnects from the store. A rank that hosts it serves on until its peers have
// disconnected too, for at most 5 seconds, and then stops it as [Server.Close] does.
func (l *Launch) Close() error {
	if l.server != nil {
		l.linger.Do(func() {
			_ = l.client.Close()
			l.server.drain(lingerTimeout, isConnected)
		})
	}
	return l.release()
}

func (l *Launch) release() (err error) {
	if l.client != nil {
		err = l.client.Close()
	}
	if l.server != nil {
		err = errors.Join(err, l.server.Close())
	}
	return err
}
