package bench

import (
	"context"
	"fmt"
	"slices"
	"time"

	"gonum.org/v1/gonum/stat"

	"github.com/mooncake-go/mooncake/internal/bench/wire"
)

const (
	// Sides take turns for this many rounds, so that they see the same states of the machine.
	minRounds, maxRounds = 3, 20
	// roundTime is what a side's turn should last: long beside the waking of its ranks.
	roundTime = 25 * time.Millisecond
	// maxRoundSamples bounds a reply.
	maxRoundSamples = 20_000
	// If any side's call is shorter than shortCallUS, the clock is read once for shortBatch calls.
	shortCallUS, shortBatch = 2, 16
	graphBatch              = 20
	// leastCallUS keeps an estimate above zero on a coarse clock.
	leastCallUS = 0.01
	// flushedSamples is the number of samples of ranks that share a process and a GPU.
	flushedSamples = 41
)

// side is one library on one team.
type side struct {
	name string
	team team
}

// trial is a side's work on one problem.
type trial struct {
	side
	*problem
	instead string
	// callUS is an estimate, and samplesUS are the times of a call.
	callUS      float64
	samplesUS   []float64
	calls       int
	allocations *uint64
}

func (t *trial) ask(ctx context.Context, request wire.Request) ([]wire.Reply, error) {
	request.Side = t.name
	requests := slices.Repeat([]wire.Request{request}, len(t.inputs))
	if request.Do == wire.Load {
		for rank := range requests {
			requests[rank].Call, requests[rank].Body = &t.problem.calls[rank], wire.With(t.inputs[rank])
		}
	}
	replies, err := t.team.Ask(ctx, requests)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", t.name, err)
	}
	return replies, nil
}

// time returns the slowest rank's time for a call in each sample, after one sample that warms up.
func (t *trial) time(ctx context.Context, samples, batch int) (timesUS []float64, allocations *uint64, _ error) {
	replies, err := t.ask(ctx, wire.Request{Do: wire.Run, Samples: samples + 1, Batch: batch})
	if err != nil {
		return nil, nil, err
	}
	timesUS = make([]float64, samples)
	for _, reply := range replies {
		for i, nanoseconds := range reply.Nanoseconds[1:] {
			timesUS[i] = max(timesUS[i], nanoseconds/1e3/float64(batch))
		}
		if reply.Allocations != nil && (allocations == nil || *reply.Allocations > *allocations) {
			allocations = reply.Allocations
		}
	}
	return timesUS, allocations, nil
}

// estimate sets callUS from ever longer runs, until one lasts a millisecond.
func (t *trial) estimate(ctx context.Context, batch int) error {
	for samples := 1; ; samples *= 8 {
		times, _, err := t.time(ctx, samples, batch)
		if err != nil {
			return err
		}
		t.callUS = max(timingOf(times).MedianUS, leastCallUS)
		if samples > maxRoundSamples/8 || (samples > 1 && t.callUS*float64(samples*batch) > 1e3) || t.callUS > 2e4 {
			return nil
		}
	}
}

func (t *trial) round(ctx context.Context, samples, batch int) error {
	times, allocations, err := t.time(ctx, samples, batch)
	if err != nil {
		return err
	}
	t.callUS = max(timingOf(times).MedianUS, leastCallUS)
	t.samplesUS, t.calls = append(t.samplesUS, times...), t.calls+(samples+1)*batch
	if allocations != nil {
		if t.allocations != nil {
			*allocations += *t.allocations
		}
		t.allocations = allocations
	}
	return nil
}

// verify checks what the last run left.
func (t *trial) verify(ctx context.Context) error {
	replies, err := t.ask(ctx, wire.Request{Do: wire.Read})
	for rank, reply := range replies {
		if err := t.check(rank, reply.Payload); err != nil {
			return fmt.Errorf("%s gave a wrong result on rank %d: %w", t.name, rank, err)
		}
	}
	return err
}

// schedule is how a point is timed.
type schedule struct {
	budget time.Duration
	// batch and samples are 0 to let the calls' length decide.
	batch, samples int
	// compounds says that a call works on the last one's result, so that only a single call can be checked.
	compounds bool
}

// prepare loads the call, checks a single one and estimates its time. It reports whether the side has it.
func (t *trial) prepare(ctx context.Context, batch int) (bool, error) {
	replies, err := t.ask(ctx, wire.Request{Do: wire.Load})
	if err != nil || replies[0].Unsupported {
		return false, err
	}
	t.instead = replies[0].Instead
	if _, _, err := t.time(ctx, 0, 1); err != nil {
		return false, err
	}
	if err := t.verify(ctx); err != nil {
		return false, err
	}
	return true, t.estimate(ctx, batch)
}

// measure returns the trials of the sides that have the operation, and the calls in a sample.
func measure(ctx context.Context, sides []side, pr *problem, s schedule) (trials []*trial, batch int, _ error) {
	batch = max(s.batch, 1)
	for _, side := range sides {
		t := &trial{side: side, problem: pr}
		if supported, err := t.prepare(ctx, max(s.batch, 1)); err != nil {
			return nil, 0, err
		} else if !supported {
			continue
		}
		if trials = append(trials, t); s.batch == 0 && t.callUS < shortCallUS {
			batch = shortBatch
		}
	}
	share := s.budget / time.Duration(len(trials))
	rounds := min(max(int(share/roundTime), minRounds), maxRounds)
	if s.samples != 0 {
		rounds = 1
	}
	for range rounds {
		for _, t := range trials {
			samples := s.samples
			if samples == 0 {
				samples = min(max(int(share.Seconds()*1e6/float64(rounds*batch)/t.callUS), 1), maxRoundSamples)
			}
			if err := t.round(ctx, samples, batch); err != nil {
				return nil, 0, err
			}
		}
	}
	for _, t := range trials {
		if !s.compounds {
			if err := t.verify(ctx); err != nil {
				return nil, 0, err
			}
		}
	}
	return trials, batch, nil
}

func (t *trial) timing() Timing {
	timing := timingOf(t.samplesUS)
	timing.Name, timing.Instead = t.name, t.instead
	if t.allocations != nil {
		timing.Allocations = new(float64(*t.allocations) / float64(t.calls))
	}
	return timing
}

func timingOf(samplesUS []float64) Timing {
	sorted := slices.Sorted(slices.Values(samplesUS))
	return Timing{
		MedianUS: stat.Quantile(0.5, stat.Empirical, sorted, nil),
		P99US:    stat.Quantile(0.99, stat.Empirical, sorted, nil),
		MeanUS:   stat.Mean(sorted, nil),
		Samples:  len(sorted),
	}
}
