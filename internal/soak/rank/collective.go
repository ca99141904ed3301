package rank

import (
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/mooncake-go/mooncake/pg"
)

// mostElements take several steps of the library's pipeline.
const mostElements = 450_000

// collective is one rank's part in a random call. All ranks draw the same.
type collective struct {
	*pattern
	rank, slots, root int
	// length is that of a part.
	length   int
	op       pg.Op
	inPlace  bool
	salt     uint32
	src, dst array[int32]
}

func drawLength(random *rand.Rand, most int) int {
	switch random.IntN(12) {
	case 0:
		return 0
	case 1:
		return most/2 + random.IntN(most/2)
	}
	return int(math.Pow(float64(most), random.Float64()))
}

func drawCollective(random *rand.Rand, rank, slots int) *collective {
	c := &collective{
		pattern: &patterns[random.IntN(len(patterns))], rank: rank, slots: slots, root: random.IntN(slots),
		op: []pg.Op{pg.Sum, pg.Avg, pg.Max}[random.IntN(3)], inPlace: random.IntN(2) == 0, salt: random.Uint32(),
	}
	switch {
	case c.is(object):
		c.length, c.inPlace = drawLength(random, mostElements/10), false
	case c.is(splitsInput | splitsOutput):
		c.length = drawLength(random, mostElements*2/3)
	case !c.is(noData):
		c.length = drawLength(random, mostElements)
	}
	return c
}

func (c *collective) String() string {
	return fmt.Sprintf("%s of %d (root %d, %s, in place: %t)", c.name, c.length, c.root, c.op, c.inPlace)
}

func (c *collective) given(from, to int) []int32 {
	if !c.is(splitsInput) {
		to = 0
	}
	return elements(c.salt, from, to, c.length)
}

func (c *collective) parts(split flow) int {
	if c.is(split) {
		return c.slots
	}
	return 1
}

// prepare lays out the tensors and fills them.
func (c *collective) prepare(m *memory) {
	m.reset()
	c.src, c.dst = allocate[int32](m, c.parts(splitsInput)*c.length), allocate[int32](m, c.parts(splitsOutput)*c.length)
	spoil(c.dst.values)
	switch {
	case c.is(oneTensor) || (c.inPlace && c.parts(splitsInput) == c.parts(splitsOutput)):
		c.src = c.dst
	case c.inPlace && c.is(splitsOutput):
		c.src = c.dst.part(c.rank, c.length)
	case c.inPlace:
		c.dst = c.src.part(c.rank, c.length)
	}
	for to := range c.parts(splitsInput) {
		copy(c.src.part(to, c.length).values, c.given(c.rank, to))
	}
}

// check compares the output with what the survivors gave. Each lost rank may have had a part in it too.
// zeroed holds the other ranks that are known to have been active once.
func (c *collective) check(survivors, lost, zeroed Set) error {
	switch {
	case c.is(fromRoot) && !survivors.has(c.root):
		return nil
	case c.is(toRoot) && c.rank != c.root:
		return expect("its own input", c.src.values, c.given(c.rank, 0))
	case c.is(reduces):
		return expect("the reduction", c.dst.values, c.reductions(survivors, lost)...)
	case c.is(fromRoot):
		return expect("the root's part", c.dst.values, c.given(c.root, c.rank))
	}
	for from := range c.parts(splitsOutput) {
		want := make([]int32, c.length)
		if survivors.has(from) {
			want = c.given(from, c.rank)
		} else if !(lost | zeroed).has(from) {
			continue
		}
		if err := expect(fmt.Sprint("the slot of rank ", from), c.dst.part(from, c.length).values, want); err != nil {
			return err
		}
	}
	return nil
}

// reductions returns the results with each choice of the lost ranks' terms, starting with none.
func (c *collective) reductions(survivors, lost Set) (choices [][]int32) {
	for extra := range lost + 1 {
		if extra&^lost != 0 {
			continue
		}
		var terms [][]int32
		for _, from := range (survivors | extra).ranks() {
			terms = append(terms, c.given(from, c.rank))
		}
		choices = append(choices, reduction(c.op, terms))
	}
	return choices
}

func (c *collective) digest(survivors Set) uint32 {
	if c.is(splitsInput|toRoot) || (c.is(fromRoot) && !survivors.has(c.root)) {
		return 0
	}
	return digest(c.dst.values)
}
