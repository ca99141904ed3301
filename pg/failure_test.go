package pg_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/mooncake-go/mooncake/internal/ranktest"
	"github.com/mooncake-go/mooncake/pg"
)

func requireLost(r *ranktest.Rank, err error, ranks ...int) {
	r.T.Helper()
	var lost *pg.LostError
	require.ErrorAs(r.T, err, &lost)
	require.Equal(r.T, ranks, lost.Ranks)
}

// Tests that kill have Kill in their names, since they must not run under MPS.
func TestAKillInTheMiddleOfTrafficIsAnErrorOnEveryRank(t *testing.T) {
	ranktest.OnEachDevice(t, func(t *testing.T, device int) {
		for victim, length := range []int{4 << 20, 1, 20_000} {
			t.Run(fmt.Sprint("rank-", victim), func(t *testing.T) {
				ranktest.Processes(t, 3, func(r *ranktest.Rank) {
					m := r.Memory(device, 32<<20)
					requireUsable(r, m)
					if r.World.Rank() == victim {
						time.AfterFunc(30*time.Millisecond, r.Die)
					}
					data := filled(m, length, int32(1))
					var err error
					for err == nil {
						err = m.Outcome(m.World, pg.AllReduce(r.Ctx, m.World, data, pg.Max))
					}
					requireLost(r, err, victim)
					requireLost(r, pg.Barrier(r.Ctx, m.World), victim)
				})
			})
		}
	})
}

func TestAKillFailsTransfersAndNewGroups(t *testing.T) {
	onTwoProcesses(t, 1<<20, func(r *ranktest.Rank, m *ranktest.Memory, peer int) {
		requireUsable(r, m)
		if r.World.Rank() == 0 {
			r.Meet("posted")
			r.Die()
		}
		in, out := filled(m, 5, int8(1)), filled(m, 5, int8(1))
		receive, send := pg.IRecv(r.Ctx, m.World, in, peer, 0), pg.ISend(r.Ctx, m.World, out, peer, 0)
		r.Meet("posted")
		requireLost(r, receive.Wait(r.Ctx), 0)
		requireLost(r, send.Wait(r.Ctx), 0)
		_, err := r.World.NewGroup(r.Ctx, "late", []int{0, 1})
		requireLost(r, err, 0)
	})
}

func TestARankThatFinishesAndIsKilledFailsNoCallAtItsPeers(t *testing.T) {
	ranktest.OnEachDevice(t, func(t *testing.T, device int) {
		ranktest.Processes(t, 3, func(r *ranktest.Rank) {
			m := r.Memory(device, 8<<20)
			data := filled(m, 1<<20, int32(r.World.Rank()))
			require.NoError(r.T, m.Outcome(m.World, pg.Broadcast(r.Ctx, m.World, data, 0)))
			if r.World.Rank() == 0 {
				r.Die()
			}
			requireBytes(r.T, make([]byte, data.Size()), m.Read(data), "broadcast")
		})
	})
}

func TestALateRankIsNamedOnEveryRank(t *testing.T) {
	onTwoAndThreeRanks(t, func(r *ranktest.Rank, m *ranktest.Memory) {
		requireUsable(r, m)
		r.Meet("ready")
		data := filled(m, 4, int32(1))
		if r.World.Rank() == 1 {
			r.Meet("gave up")
			require.Eventually(r.T, func() bool { return r.World.Team().Absent(0) != nil }, ranktest.Timeout, time.Millisecond)
		} else {
			require.NoError(r.T, r.World.SetTimeout(100*time.Millisecond))
			defer r.Meet("gave up")
		}
		err := m.Outcome(m.World, pg.AllReduce(r.Ctx, m.World, data, pg.Sum))
		require.Equal(r.T, &pg.TimeoutError{Ranks: []int{1}, After: 100 * time.Millisecond}, err)
	})
}

func TestAbortEndsAWaitAndTellsThePeers(t *testing.T) {
	onTwoAndThreeRanks(t, func(r *ranktest.Rank, m *ranktest.Memory) {
		requireUsable(r, m)
		r.Meet("ready")
		data := filled(m, 4, int32(1))
		if r.World.Rank() != 0 {
			_, err := pg.Recv(r.Ctx, m.World, data, 0, 0)
			requireLost(r, m.Outcome(m.World, err), 0)
			r.Meet("failed")
			return
		}
		time.AfterFunc(50*time.Millisecond, r.World.Abort)
		require.ErrorIs(r.T, m.Outcome(m.World, pg.AllReduce(r.Ctx, m.World, data, pg.Sum)), pg.ErrAborted)
		r.Meet("failed")
	})
}

func TestALossTravelsDownAPipeline(t *testing.T) {
	ranktest.Goroutines(t, 3, func(r *ranktest.Rank) {
		if rank := r.World.Rank(); rank == 0 {
			r.World.Abort()
		} else {
			_, err := pg.Recv(r.Ctx, r.World, []int{0}, rank-1, 0)
			requireLost(r, err, 0)
		}
		r.Meet("failed")
	})
}

func TestAContextCanReplaceTheTimeout(t *testing.T) {
	ranktest.Goroutines(t, 2, func(r *ranktest.Rank) {
		if r.World.Rank() == 0 {
			err := pg.Barrier(pg.WithTimeout(r.Ctx, time.Millisecond), r.World)
			require.Equal(r.T, &pg.TimeoutError{Ranks: []int{1}, After: time.Millisecond}, err)
		}
		r.Meet("gave up")
	})
}

func TestACancelledCollectiveFailsThePeers(t *testing.T) {
	ranktest.Goroutines(t, 3, func(r *ranktest.Rank) {
		if r.World.Rank() != 0 {
			r.Meet("cancelled")
			requireLost(r, pg.Barrier(r.Ctx, r.World), 0)
			return
		}
		ctx, cancel := context.WithTimeout(r.Ctx, 20*time.Millisecond)
		defer cancel()
		require.ErrorIs(r.T, pg.Barrier(ctx, r.World), context.DeadlineExceeded)
		r.Meet("cancelled")
	})
}

func TestCloseFinishesStartedWorkAndEndsTheRest(t *testing.T) {
	onTwoProcesses(t, 1<<20, func(r *ranktest.Rank, m *ranktest.Memory, peer int) {
		requireUsable(r, m)
		data, unwanted := filled(m, 4, int32(1)), filled(m, 4, int32(1))
		work := m.World.Start(r.Ctx, func(ctx context.Context, g *pg.Group) error {
			time.Sleep(time.Duration(peer) * 50 * time.Millisecond)
			return pg.AllReduce(ctx, g, data, pg.Sum)
		})
		var receive *pg.Work
		if peer == 0 {
			receive = pg.IRecv(r.Ctx, m.World, unwanted, r.World.Rank(), 0)
		}
		require.NoError(r.T, r.World.Close())
		require.NoError(r.T, work.Wait(r.Ctx))
		require.Equal(r.T, []int32{2, 2, 2, 2}, read[int32](m, data))
		require.ErrorIs(r.T, pg.Barrier(r.Ctx, m.World), pg.ErrClosed)
		require.ErrorIs(r.T, pg.Send(r.Ctx, m.World, data, peer, 0), pg.ErrClosed)
		if receive != nil {
			require.ErrorIs(r.T, receive.Join(r.Ctx, m.Stream), pg.ErrClosed)
			require.ErrorIs(r.T, receive.Wait(r.Ctx), pg.ErrClosed)
		}
	})
}

func TestShutdownEndsWorkThatNoPeerJoins(t *testing.T) {
	onTwoProcesses(t, 1<<20, func(r *ranktest.Rank, m *ranktest.Memory, peer int) {
		requireUsable(r, m)
		if peer == 1 {
			work := m.World.Start(r.Ctx, pg.Barrier)
			ctx, cancel := context.WithTimeout(r.Ctx, 50*time.Millisecond)
			defer cancel()
			require.ErrorIs(r.T, r.World.Shutdown(ctx), context.DeadlineExceeded)
			require.Error(r.T, work.Wait(r.Ctx))
		}
		r.Meet("closed")
	})
}
