package soak

import (
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/mooncake-go/mooncake/internal/soak/rank"
)

// Delays are drawn on a logarithmic scale, so that blows land within a call, a recovery or a join of each other.
const shortestDelay, longestDelay = 50 * time.Microsecond, 30 * time.Millisecond

// A kind of blow gets a number from 0 to 1, to vary its length.
type kind struct {
	name string
	deal func(j *job, ctx context.Context, victim int, length float64) error
}

var (
	kill = &kind{"kill", (*job).kill}
	// freeze lasts until the others have gone on.
	freeze = &kind{"freeze", func(j *job, ctx context.Context, victim int, length float64) error {
		return j.stop(ctx, victim, 1+length/4, true)
	}}
	// brink ends at about the time of the eviction.
	brink = &kind{"freeze to the brink", func(j *job, ctx context.Context, victim int, length float64) error {
		return j.stop(ctx, victim, 0.8+length/4, false)
	}}
	// pause must evict nobody.
	pause = &kind{"pause", func(j *job, ctx context.Context, victim int, length float64) error {
		return j.stop(ctx, victim, length/5, false)
	}}
	dismiss = &kind{"dismiss", (*job).dismiss}
)

type blow struct {
	*kind
	// The delay counts from the next cue of any rank, if there is one and it comes soon.
	cue    rank.Cue
	delay  time.Duration
	length float64
}

// episode holds the blows for each victim, which come one after the other.
type episode map[int][]blow

// drawEpisode keeps to the rule for going on: one survivor is enough after crashes, and silence needs a majority.
func drawEpisode(random *rand.Rand, ranks, elder int) episode {
	kinds, mostVictims := []*kind{kill, kill, kill, kill, dismiss}, ranks-1
	if random.IntN(3) == 0 {
		kinds, mostVictims = []*kind{kill, freeze, brink, pause, pause}, (ranks-1)/2
	}
	e, together := episode{}, random.IntN(4) == 0
	for _, victim := range random.Perm(ranks)[:1+random.IntN(1+random.IntN(mostVictims+1))%mostVictims] {
		for len(e[victim]) == 0 || random.IntN(4) == 0 {
			b := blow{kind: kinds[random.IntN(len(kinds))], length: random.Float64()}
			if b.kind == kill && victim == elder {
				b.kind = kinds[len(kinds)-1]
			}
			cues := []rank.Cue{0, rank.Calling, rank.Calling}
			if len(e) > 0 {
				cues = []rank.Cue{0, 0, rank.Joining, rank.Joining, rank.Joined}
			}
			if !together || len(e[victim]) > 0 {
				b.cue = cues[random.IntN(len(cues))]
				b.delay = time.Duration(float64(shortestDelay) * math.Pow(float64(longestDelay/shortestDelay), random.Float64()))
			}
			e[victim] = append(e[victim], b)
		}
	}
	return e
}

func (j *job) play(ctx context.Context, e episode) error {
	victims, ctx := errgroup.WithContext(ctx)
	for victim, blows := range e {
		victims.Go(func() error {
			for _, b := range blows {
				if b.cue != 0 {
					j.awaitCue(ctx, b.cue)
				}
				time.Sleep(b.delay)
				j.say("%s rank %d", b.name, victim)
				j.locked(func() { j.summary.Blows[b.name]++ })
				if err := b.deal(j, ctx, victim, b.length); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return victims.Wait()
}

func (j *job) awaitCue(ctx context.Context, cue rank.Cue) {
	ctx, cancel := context.WithTimeout(ctx, j.FailureTimeout)
	defer cancel()
	var before int
	j.locked(func() { before = j.cues[cue] })
	_ = j.await(ctx, "a cue", func() bool { return j.cues[cue] > before })
}

func (j *job) kill(_ context.Context, victim int, _ float64) error {
	m := j.member(victim)
	j.locked(func() { m.killed = true })
	if err := m.Signal(syscall.SIGKILL); err != nil {
		return err
	}
	return j.start(victim, true)
}

// stop lasts for a multiple of the failure timeout.
func (j *job) stop(ctx context.Context, victim int, timeouts float64, untilOthersGoOn bool) error {
	m := j.member(victim)
	if err := m.Signal(syscall.SIGSTOP); err != nil {
		return err
	}
	time.Sleep(time.Duration(timeouts * float64(j.FailureTimeout)))
	now := rank.Now()
	err := j.await(ctx, "a step without the frozen rank", func() bool {
		return !untilOthersGoOn || slices.ContainsFunc(j.members, func(other *member) bool { return other.step.Began > now })
	})
	if err != nil {
		return err
	}
	j.say("continue rank %d", victim)
	return m.Signal(syscall.SIGCONT)
}

func (j *job) dismiss(ctx context.Context, victim int, _ float64) error {
	m := j.member(victim)
	// A process that is starting would die of the signal, and two signals could merge.
	err := j.await(ctx, "a rank to dismiss", func() bool { return m.step.Began != 0 && m.step.Left == m.asked })
	if err != nil {
		return err
	}
	j.locked(func() { m.asked++ })
	return m.Signal(rank.Leave)
}
