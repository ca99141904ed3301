package rank

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/mooncake-go/mooncake/pg"
)

// joinPatience bounds a step's waits for a joiner, or of one. A later step tries again.
const joinPatience = time.Second

// The parts of a step each have their own random numbers, since not all ranks take part in each.
const (
	forChanges = iota
	forWorld
	forSubgroup
)

func (p *process) random(part uint64) *rand.Rand {
	return rand.New(rand.NewPCG(p.config.Seed+part, uint64(p.step)))
}

// takeStep changes the members, calls the roll, and makes calls among those that answered.
func (p *process) takeStep(ctx context.Context) error {
	began := Now()
	// Whom a wait is for may be the rank that is lost, whose replacement needs a later step.
	calm, interrupt := context.WithCancel(ctx)
	defer interrupt()
	p.interrupt.Store(&interrupt)

	own, err := p.changeMembers(ctx, calm)
	if err != nil {
		return err
	}
	if err := p.callRoll(ctx, own); err != nil {
		return err
	}
	if err := p.useSubgroup(ctx, calm); err != nil {
		return err
	}
	if err := p.useWorld(ctx); err != nil {
		return err
	}
	if own&(wantsOut|wantsSubgroup) == 0 {
		p.report(Report{Step: &Step{Began: began, Left: int(p.left)}})
	}
	if !p.measuring.Swap(false) {
		return nil
	}
	// Pages of its own that the rank touches late must not look like growth.
	clear(p.onHost.host.Bytes())
	footprint, err := measure()
	p.report(Report{Footprint: footprint})
	return err
}

// changeMembers acts on the last roll call, and returns this rank's answer to the next.
func (p *process) changeMembers(ctx, calm context.Context) (own flags, err error) {
	if p.last != nil {
		if err := p.changeWorld(ctx, calm); err != nil {
			return 0, err
		}
	}
	switch sub := p.subgroup; {
	case p.leaving() && sub != nil && sub.active():
		_, err = sub.Deactivate(ctx, sub.Rank())
		return wantsOut, err
	case p.leaving():
		return wantsOut, nil
	case sub == nil:
		return 0, nil
	case sub.active():
		return inSubgroup, nil
	}
	return wantsSubgroup, nil
}

func (p *process) changeWorld(ctx, calm context.Context) error {
	world := p.world
	// In some steps all ranks make the changes, and in others only one, which may be one that leaves.
	random, ranks := p.random(forChanges), world.present.ranks()
	acts := random.IntN(2) == 0 || ranks[random.IntN(len(ranks))] == world.Rank()
	if leavers := p.last.with(wantsOut); leavers != 0 && acts {
		if _, err := world.Deactivate(ctx, leavers.ranks()...); err != nil {
			return err
		}
		world.early |= leavers
	}
	absent := (everyone(p.config.Size) &^ p.last.with(here)).ranks()
	ready, err := world.PeerState(ctx, absent...)
	if err != nil || !acts || !slices.Contains(ready, true) {
		return err
	}
	var joiners Set
	for i, rank := range absent {
		if ready[i] {
			joiners |= setOf(rank)
		}
	}
	calm, cancel := context.WithTimeout(calm, joinPatience)
	defer cancel()
	return world.activate(calm, joiners)
}

func (p *process) callRoll(ctx context.Context, own flags) error {
	before := p.world.present
	if p.step == 0 {
		own |= joiner
	}
	r, lost, err := p.world.rollCall(ctx, own)
	if err != nil {
		return err
	}
	if unreported := before &^ (r.with(here) | lost | p.last.with(wantsOut)); unreported != 0 {
		return fmt.Errorf("no call has reported the loss of %v", unreported)
	}
	if alive := p.gone & r.with(here); alive != 0 {
		return fmt.Errorf("%v answered a roll call after being reported lost", alive)
	}
	changed := r.with(joiner)|p.last.with(wantsOut) != 0
	if p.last, p.gone = r, 0; changed {
		return p.buffer.UpdateMembers(ctx, p.config.Device)
	}
	return nil
}

// useSubgroup leaves the subgroup idle in most steps, so that it also misses whole lives of its ranks.
func (p *process) useSubgroup(ctx, calm context.Context) error {
	sub, random := p.subgroup, p.random(forSubgroup)
	var members, joiners Set
	for rank, worldRank := range subgroupRanks(p.config.Size) {
		if p.last.with(inSubgroup).has(worldRank) {
			members |= setOf(rank)
		} else if p.last.with(wantsSubgroup).has(worldRank) {
			joiners |= setOf(rank)
		}
	}
	if sub == nil || !(members | joiners).has(sub.Rank()) {
		return nil
	}
	calm, cancel := context.WithTimeout(calm, joinPatience)
	defer cancel()
	var err error
	switch {
	case members == 0 && joiners != everyone(len(sub.mask)):
		// It can be founded anew only by all of its ranks that are in the job.
		return nil
	case joiners.has(sub.Rank()):
		if err = sub.join(calm); err != nil && errors.Is(err, calm.Err()) {
			return nil
		}
	case joiners != 0:
		err = sub.activate(calm, joiners)
	}
	if err == nil && random.IntN(4) == 0 {
		if _, _, err = sub.rollCall(ctx, 0); err == nil {
			err = sub.collective(ctx, random)
		}
	}
	if err != nil && !is[*pg.InactiveError](err) {
		return fmt.Errorf("in the subgroup: %w", err)
	}
	return err
}

func (p *process) useWorld(ctx context.Context) (err error) {
	random := p.random(forWorld)
	if err := p.world.collective(ctx, random); err != nil {
		return err
	}
	switch random.IntN(3) {
	case 0:
		p.gone, err = p.world.ring(ctx, random)
	case 1:
		p.gone, err = p.useExperts(ctx, random)
	}
	return err
}
