package rank

import (
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/mooncake-go/mooncake/pg"
	"github.com/mooncake-go/mooncake/tensor"
)

const (
	// mostElements take several steps of the library's pipeline.
	mostElements = 450_000
	unwritten    = -1
)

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

// element is what one rank gives to another at an index. It is positive, and sums of it do not overflow.
func element(salt uint32, from, to, index int) int32 {
	mixed := (salt + uint32(index)) * (0x9e3779b1 + uint32(from)<<21 + uint32(to)<<13)
	return int32((mixed^mixed>>15)*0x85ebca6b>>8) + 1
}

func (c *collective) given(from, to, index int) int32 {
	if !c.is(splitsInput) {
		to = 0
	}
	return element(c.salt, from, to, index)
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
	for i := range c.dst.values {
		c.dst.values[i] = unwritten
	}
	switch {
	case c.is(oneTensor) || (c.inPlace && c.parts(splitsInput) == c.parts(splitsOutput)):
		c.src = c.dst
	case c.inPlace && c.is(splitsOutput):
		c.src = c.dst.part(c.rank, c.length)
	case c.inPlace:
		c.dst = c.src.part(c.rank, c.length)
	}
	for to := range c.parts(splitsInput) {
		part := c.src.part(to, c.length).values
		for i := range part {
			part[i] = c.given(c.rank, to, i)
		}
	}
}

// check compares the output with what the survivors gave. Each lost rank may have had a part in it too.
// zeroed holds the other ranks that are known to have been active once.
func (c *collective) check(survivors, lost, zeroed Set) error {
	switch {
	case c.is(fromRoot) && !survivors.has(c.root):
		return nil
	case c.is(toRoot) && c.rank != c.root:
		return expect(c.src.values, "its own input", func(i int) int32 { return c.given(c.rank, 0, i) })
	case c.is(reduces):
		return c.checkReduction(survivors, lost)
	case c.is(fromRoot):
		return expect(c.dst.values, "the root's part", func(i int) int32 { return c.given(c.root, c.rank, i) })
	}
	for from := range c.parts(splitsOutput) {
		part, want := c.dst.part(from, c.length).values, func(int) int32 { return 0 }
		if survivors.has(from) {
			want = func(i int) int32 { return c.given(from, c.rank, i) }
		} else if !(lost | zeroed).has(from) {
			continue
		}
		if err := expect(part, fmt.Sprint("the slot of rank ", from), want); err != nil {
			return err
		}
	}
	return nil
}

func expect(values []int32, what string, want func(index int) int32) error {
	for i, value := range values {
		if value != want(i) {
			return fmt.Errorf("%s has %d at %d, not %d", what, value, i, want(i))
		}
	}
	return nil
}

func (c *collective) checkReduction(survivors, lost Set) error {
	var choices [][]int
	for extra := range lost + 1 {
		if extra&^lost == 0 {
			choices = append(choices, (survivors | extra).ranks())
		}
	}
	for i, value := range c.dst.values {
		if !slices.ContainsFunc(choices, func(terms []int) bool { return c.reduction(terms, i) == value }) {
			return fmt.Errorf("element %d is %d, and the survivors' reduction %d", i, value, c.reduction(choices[0], i))
		}
	}
	return nil
}

func (c *collective) reduction(terms []int, index int) int32 {
	var sum, most int32
	for _, from := range terms {
		term := c.given(from, c.rank, index)
		sum, most = sum+term, max(most, term)
	}
	switch c.op {
	case pg.Max:
		return most
	case pg.Avg:
		return sum / int32(len(terms))
	}
	return sum
}

func (c *collective) digest(survivors Set) uint32 {
	if c.is(splitsInput|toRoot) || (c.is(fromRoot) && !survivors.has(c.root)) {
		return 0
	}
	return digest(c.dst.values)
}

func digest(values []int32) uint32 { return crc32.ChecksumIEEE(tensor.Of(values).Bytes()) }
