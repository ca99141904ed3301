package pg_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/mooncake-go/mooncake/internal/ranktest"
	"github.com/mooncake-go/mooncake/pg"
)

// stage has all ranks of a job in one test's hands, so that it can order their calls.
type stage struct {
	*testing.T
	store mapStore
	log   *zap.Logger
}

func (s *stage) init(rank, size int, membership pg.Membership) *pg.Group {
	g, err := pg.Init(s.Context(), pg.Config{Rank: rank, Size: size, Store: &s.store, Timeout: ranktest.Timeout, Logger: s.log, Membership: membership})
	require.NoError(s, err)
	s.Cleanup(func() { _ = g.Close() })
	return g
}

func (s *stage) found(size, capacity int) []*pg.Group {
	groups := make([]*pg.Group, size)
	s.each(groups, func(rank int, _ *pg.Group) error {
		groups[rank] = s.init(rank, size, pg.Membership{Capacity: capacity})
		return nil
	})
	return groups
}

func (s *stage) each(groups []*pg.Group, call func(index int, g *pg.Group) error) {
	var calls sync.WaitGroup
	for index, g := range groups {
		calls.Go(func() { assert.NoError(s, call(index, g)) })
	}
	calls.Wait()
}

// admit has a member activate the joiners.
func (s *stage) admit(member *pg.Group, joiners ...*pg.Group) {
	s.each(joiners, func(_ int, g *pg.Group) error {
		joined := make(chan error)
		go func() { joined <- g.Join(s.Context()) }()
		_, err := member.Activate(s.Context(), g.Rank())
		return errors.Join(err, <-joined)
	})
}

// requireOneGroup passes over the loss that a call may report.
func (s *stage) requireOneGroup(groups ...*pg.Group) {
	s.Helper()
	s.each(groups, func(_ int, g *pg.Group) error {
		_, count := pg.Barrier(s.Context(), g), []int{1}
		err := pg.AllReduce(s.Context(), g, count, pg.Sum)
		assert.Equal(s, len(groups), count[0])
		return err
	})
}

var extension = pg.Membership{Extension: true}

func TestReplacementsFindSurvivorsThatTheirSizeLeavesOut(t *testing.T) {
	s := &stage{T: t}
	g := append(s.found(2, 4), s.init(2, 3, extension), s.init(3, 4, extension))
	s.admit(g[0], g[2:]...)
	require.NoError(t, errors.Join(g[0].Close(), g[1].Close()))
	s.requireOneGroup(g[2:]...)
	g[0], g[1] = s.init(0, 1, extension), s.init(1, 2, extension)
	s.admit(g[3], g[:2]...)
	s.requireOneGroup(g...)
}

func TestAReplacementThatComesTooEarlyHidesNoMember(t *testing.T) {
	s := &stage{T: t}
	g, early := s.found(2, 2), s.init(1, 2, extension)
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	require.ErrorContains(t, early.Join(ctx), "the job still has a live rank 1")
	waited := make(chan error)
	go func() { waited <- early.Join(t.Context()) }()
	require.NoError(t, g[0].Close())
	s.requireOneGroup(g[1])
	g[0] = s.init(0, 2, extension)
	s.admit(g[1], g[0])
	s.requireOneGroup(g...)
	require.NoError(t, early.Close())
	require.ErrorIs(t, <-waited, pg.ErrClosed)
}

func TestAGroupThatHasGrownIsFoundedAnewWithAllOfItsRanks(t *testing.T) {
	s := &stage{T: t}
	g := append(s.found(2, 3), s.init(2, 3, extension))
	s.admit(g[0], g[2])
	s.each(g, func(_ int, g *pg.Group) error {
		_, err := g.Deactivate(t.Context(), 0, 1, 2)
		return errors.Join(err, g.Join(t.Context()))
	})
	s.requireOneGroup(g...)
}

func TestANewGroupHasTheRanksThatOneMemberChangedJustBefore(t *testing.T) {
	s := &stage{T: t}
	g := s.found(3, 3)
	newGroup := func(rank int, change func()) *pg.Group {
		if rank == 0 {
			// Rank 1 has begun by now, as a rule.
			time.Sleep(50 * time.Millisecond)
			change()
		}
		made, err := g[rank].NewGroup(t.Context(), "new", []int{0, 1, 2})
		require.NoError(t, err)
		t.Cleanup(func() { _ = made.Close() })
		return made
	}
	made := make([]*pg.Group, 3)
	s.each(g[:2], func(rank int, g *pg.Group) (err error) {
		made[rank] = newGroup(rank, func() { _, err = g.Deactivate(t.Context(), 2) })
		return err
	})
	s.requireOneGroup(made[:2]...)
	s.each(g, func(rank int, g *pg.Group) (err error) {
		if rank == 2 {
			err = g.Join(t.Context())
		}
		made[rank] = newGroup(rank, func() { _, err = g.Activate(t.Context(), 2) })
		return err
	})
	s.requireOneGroup(made...)
}

func TestRanksWhoseSizesDifferAgreeAfterOneMismatch(t *testing.T) {
	s := &stage{T: t}
	g := s.found(4, 4)
	require.NoError(t, g[3].Close())
	require.ErrorAs(t, pg.Send(t.Context(), g[0], []int{1}, 3, 0), new(*pg.LostError))
	s.each(g[:3], func(_ int, g *pg.Group) error {
		data := make([]int, 12)
		assert.ErrorAs(t, pg.AllToAll(t.Context(), g, data, data), new(*pg.MismatchError))
		assert.ErrorAs(t, pg.AllToAll(t.Context(), g, data, data), new(*pg.LostError))
		return pg.AllToAll(t.Context(), g, data, data)
	})
}

func TestEachChangeIsOneLineInTheLogOfEachRank(t *testing.T) {
	core, logs := observer.New(zap.InfoLevel)
	s := &stage{T: t, log: zap.New(core)}
	g := s.found(3, 3)
	lines := func() []observer.LoggedEntry { return logs.FilterField(zap.Int("rank", 1)).All() }
	_, err := g[2].Deactivate(t.Context(), 2)
	require.NoError(t, err)
	s.admit(g[0], g[2])
	s.requireOneGroup(g...)
	require.NoError(t, g[0].Close())
	require.Eventually(t, func() bool { return len(lines()) >= 3 }, ranktest.Timeout, time.Millisecond)
	var said [][]any
	for _, line := range lines() {
		said = append(said, []any{line.Message, line.ContextMap()["peer"], line.ContextMap()["cause"]})
		require.Contains(t, line.ContextMap(), "took")
	}
	require.Equal(t, [][]any{
		{"deactivated a rank", int64(2), "it was deactivated"},
		{"activated a rank", int64(2), "it waited to join"},
		{"evicted a rank from the job", int64(0), "it left the job"},
	}, said)
}
