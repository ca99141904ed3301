// Package collective runs collectives, on the host over shared memory and on GPUs as kernels.
//
// Every collective is the same pipeline of steps over cache-sized pieces. In each round a rank
// stages one step's input in its own window, signals, and waits for the signal of every peer.
// A signal also says that its sender has seen all signals of the round before, and so holds that
// step's result. A step is committed, which writes the caller's output, only once all ranks hold
// it. Until then every input is intact, so that the step could be done again without a lost rank.
package collective

import (
	"github.com/mooncake-go/mooncake/internal/reduce"
	"github.com/mooncake-go/mooncake/tensor"
)

// Kind names a collective.
type Kind uint8

// The collectives. Refused stands in for a call whose arguments were wrong, so that peers fail too.
const (
	Refused Kind = iota
	Barrier
	AllReduce
	Reduce
	Broadcast
	AllGather
	Gather
	Scatter
	ReduceScatter
	AllToAll
)

// traits are all that the pipeline needs to know of a kind.
type traits struct {
	name string
	// splitsInput and splitsOutput say that Inputs or Outputs stand in place of Input or Output.
	splitsInput, splitsOutput bool
	reduces                   bool
	// fromRoot and toRoot say that only the root gives, or only the root takes.
	fromRoot, toRoot bool
}

var kinds = [...]traits{
	Refused:       {name: "refused"},
	Barrier:       {name: "barrier"},
	AllReduce:     {name: "all_reduce", reduces: true},
	Reduce:        {name: "reduce", reduces: true, toRoot: true},
	Broadcast:     {name: "broadcast", fromRoot: true},
	AllGather:     {name: "all_gather", splitsOutput: true},
	Gather:        {name: "gather", splitsOutput: true, toRoot: true},
	Scatter:       {name: "scatter", splitsInput: true, fromRoot: true},
	ReduceScatter: {name: "reduce_scatter", splitsInput: true, reduces: true},
	AllToAll:      {name: "all_to_all", splitsInput: true, splitsOutput: true},
}

// even reports whether all ranks have one size, so that no table of sizes is needed.
func (t *traits) even() bool { return !t.splitsInput && !t.splitsOutput }

func (t *traits) rooted() bool { return t.fromRoot || t.toRoot }

// Reduction is an Op with the factor that PremulSum needs.
type Reduction struct {
	Op     reduce.Op
	Factor float64
	// FactorAt, if set, holds the factor in memory, which a GPU reads in stream order.
	FactorAt *tensor.View
}

// Parts is one view for each rank: those of List, or else equal pieces of Flat.
type Parts struct {
	List []tensor.View
	Flat tensor.View
	each int
}

func (p *Parts) of(rank int) tensor.View {
	if p.List != nil {
		return p.List[rank]
	}
	return p.Flat.Slice(rank*p.each, (rank+1)*p.each)
}

// Call is one rank's arguments. Fields that its kind does not use on this rank are ignored.
type Call struct {
	Kind            Kind
	Root            int
	Reduction       Reduction
	Input, Output   tensor.View
	Inputs, Outputs Parts

	// Check sets these.
	*traits
	rank, size int
	dtype      tensor.DType
}

func (c *Call) gives(to int) bool {
	return (!c.fromRoot || c.rank == c.Root) && (!c.toRoot || to == c.Root)
}

func (c *Call) takes(from int) bool {
	return (!c.toRoot || c.rank == c.Root) && (!c.fromRoot || from == c.Root)
}

// given returns what this rank gives to another, which is empty if nothing.
func (c *Call) given(to int) tensor.View {
	switch {
	case !c.gives(to):
		return tensor.View{}
	case c.splitsInput:
		return c.Inputs.of(to)
	}
	return c.Input
}

// taken returns where what another rank gives goes, which is empty if nowhere.
func (c *Call) taken(from int) tensor.View {
	switch {
	case !c.takes(from):
		return tensor.View{}
	case c.splitsOutput:
		return c.Outputs.of(from)
	}
	return c.Output
}

// relays reports whether the call is a reduction that each rank does one shard of, for the others
// to collect. That costs a round more than reducing everything everywhere, and reads far less.
func (c *Call) relays(members, directBytes int) bool {
	return c.reduces && c.even() && members > 2 && c.Input.Size()*(members-1) > directBytes
}
