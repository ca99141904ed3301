package rank

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/mooncake-go/mooncake/pg"
	"github.com/mooncake-go/mooncake/tensor"
)

// team is a group, with what its calls have shown of its members.
type team struct {
	*pg.Group
	*process
	name string
	mask []int32
	// present answered the last roll call, and has not been lost since.
	present Set
	// seen has been present since this rank joined.
	seen Set
	// early has left this rank's mask outside a collective, and so perhaps before it leaves the others'.
	early Set
}

func (p *process) newTeam(name string, g *pg.Group) (*team, error) {
	t := &team{Group: g, process: p, name: name, mask: make([]int32, g.Capacity())}
	return t, g.MirrorMask(tensor.Of(t.mask))
}

func (t *team) active() bool { return t.Joined() && t.Err() == nil }

func (t *team) join(ctx context.Context) error {
	t.present, t.seen, t.early = 0, 0, 0
	return t.Join(ctx)
}

// activate passes over a joiner that has gone again.
func (t *team) activate(ctx context.Context, joiners Set) error {
	_, err := t.Activate(ctx, joiners.ranks()...)
	if err == nil {
		t.early |= joiners &^ maskOf(t.mask)
	} else if is[*pg.RejectedError](err) || errors.Is(err, ctx.Err()) {
		return nil
	}
	return err
}

func is[E error](err error) bool {
	_, matches := errors.AsType[E](err)
	return matches
}

// lossIn takes a loss out of an error.
func lossIn(err error) (_ Set, root bool, _ error) {
	if lost, isLoss := errors.AsType[*pg.LostError](err); isLoss {
		return setOf(lost.Ranks...), lost.Root, nil
	}
	return 0, false, err
}

// answer is a rank's entry in a roll call. That of a joiner has no step.
type answer struct {
	step  int32
	flags flags
}

type flags int32

const (
	here flags = 1 << iota
	joiner
	wantsOut
	inSubgroup
	wantsSubgroup
)

// roll is the answers by rank.
type roll []answer

func (r roll) with(f flags) (s Set) {
	for rank, a := range r {
		if a.flags&f == f {
			s |= setOf(rank)
		}
	}
	return s
}

// step returns the step that all but the joiners are in.
func (r roll) step() (step int32, _ error) {
	for _, a := range r {
		if step != 0 && a.step != 0 && a.step != step {
			return 0, fmt.Errorf("the ranks are out of step: %v", r)
		}
		step = max(step, a.step)
	}
	if step == 0 {
		return 0, fmt.Errorf("only joiners are left: %v", r)
	}
	return step, nil
}

// rollCall is the first call after a change of members. It tells them who they are, and a joiner the step.
func (t *team) rollCall(ctx context.Context, own flags) (_ roll, lost Set, _ error) {
	m := t.onDevice
	m.reset()
	all := allocate[int32](m, 2*len(t.mask))
	clear(all.values)
	mine := all.part(t.Rank(), 2)
	mine.values[0], mine.values[1] = t.step, int32(own|here)
	lost, _, err := lossIn(m.run(func() error { return pg.AllGather(ctx, t.On(m.stream), all.view, mine.view) }, t.Err))
	if err != nil {
		return nil, 0, err
	}
	var r roll
	for rank := range t.mask {
		r = append(r, answer{all.values[2*rank], flags(all.values[2*rank+1])})
	}
	if t.step, err = r.step(); err != nil {
		return nil, 0, err
	}
	if t.present = r.with(here); t.present&lost != 0 {
		return nil, 0, fmt.Errorf("%v answered a roll call that lost %v", t.present, lost)
	}
	t.seen, t.early = t.seen|t.present, t.early&t.present
	return r, lost, t.record("roll call", "all_gather", lost, digest(all.values))
}

func (t *team) record(place, name string, lost Set, digest uint32) error {
	mask := maskOf(t.mask) | t.early&t.present
	if mask != t.present {
		return fmt.Errorf("the mask has %v after a %s over %v that lost %v", mask, name, t.present, lost)
	}
	t.report(Report{Call: &Call{Step: int(t.step), Place: t.name + " " + place, Name: name, Mask: mask, Lost: lost, Digest: digest}})
	return nil
}

// collective makes a random one among those that are present.
func (t *team) collective(ctx context.Context, random *rand.Rand) error {
	c, m := drawCollective(random, t.Rank(), len(t.mask)), t.onDevice
	if c.is(object) {
		m = t.onHost
	}
	c.prepare(m)
	t.announce(c.length)
	lost, root, err := lossIn(m.run(func() error { return c.run(ctx, t.On(m.stream), c) }, t.Err))
	before := t.present
	t.present &^= lost
	switch {
	case err != nil:
	case root != (c.is(fromRoot) && !t.present.has(c.root)):
		err = fmt.Errorf("its error says that the root was lost: %t", root)
	default:
		err = c.check(t.present, before&lost, t.seen)
	}
	if err != nil {
		return fmt.Errorf("%v over %v, which lost %v: %w", c, before, lost, err)
	}
	return t.record("collective", c.name, lost, c.digest(t.present))
}
