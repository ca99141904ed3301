package rank

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/mooncake-go/mooncake/pg"
)

// ring has each rank that is present send to one and receive from another. It returns the peers that it lost.
func (t *team) ring(ctx context.Context, random *rand.Rand) (lost Set, _ error) {
	ranks, m := t.present.ranks(), t.onDevice
	length, salt, tag, shift := drawLength(random, mostElements), random.Uint32(), random.IntN(3), random.Int()
	if len(ranks) == 1 {
		return 0, nil
	}
	own, shift := slices.Index(ranks, t.Rank()), 1+shift%(len(ranks)-1)
	to, from := ranks[(own+shift)%len(ranks)], ranks[(own+len(ranks)-shift)%len(ranks)]
	m.reset()
	out, in := allocate[int32](m, length), allocate[int32](m, length)
	copy(out.values, elements(salt, t.Rank(), to, length))
	spoil(in.values)
	t.announce(length)
	var sent, received error
	err := m.run(func() error {
		g := t.On(m.stream)
		send, receive := pg.ISend(ctx, g, out.view, to, tag), pg.IRecv(ctx, g, in.view, from, tag)
		sent, received = send.Wait(ctx), receive.Wait(ctx)
		return nil
	}, func() error { return nil })
	lostTo, _, sent := lossIn(sent)
	lostFrom, _, received := lossIn(received)
	lost = lostTo | lostFrom
	t.early |= lost
	switch err = cmp.Or(err, sent, received); {
	case err != nil:
	case lost&^setOf(to, from) != 0:
		err = fmt.Errorf("they lost %v", lost)
	case !lost.has(from):
		err = expect("the message", in.values, elements(salt, from, t.Rank(), length))
	}
	if err != nil {
		return 0, fmt.Errorf("a send of %d to rank %d and a receive from rank %d: %w", length, to, from, err)
	}
	return lost, nil
}
