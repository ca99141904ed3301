package collective

import (
	"context"
	"math/bits"
	"reflect"
	"slices"

	"github.com/mooncake-go/mooncake/internal/cuda"
	"github.com/mooncake-go/mooncake/internal/layout"
	"github.com/mooncake-go/mooncake/internal/node"
	"github.com/mooncake-go/mooncake/internal/reduce"
	"github.com/mooncake-go/mooncake/internal/transport/nvlink"
	"github.com/mooncake-go/mooncake/kernels"
	"github.com/mooncake-go/mooncake/tensor"
)

const (
	// deviceDirectBytes is the most that a rank reads from its peers to save the round of a relay.
	deviceDirectBytes = 768 << 10
	// leastLaneBytes is the least work for which another lane is worth its flags.
	leastLaneBytes = 4 << 10
	warpThreads    = 32
)

var (
	// DeviceWindowBytes is how much of the start of a GPU window the collectives use.
	DeviceWindowBytes = int(reflect.TypeFor[layout.CollectiveWindow]().Size())
	partsField, _     = reflect.TypeFor[layout.CollectiveWindow]().FieldByName("Parts")
)

// Device launches one team's collectives on a GPU. One goroutine at a time may use it.
type Device struct {
	team    *node.Team
	kernels map[string]cuda.Kernel
	// lanes is 0 until the peers' windows are mapped.
	lanes int
}

// NewDevice loads the kernels.
func NewDevice(team *node.Team, gpu *cuda.Device) (*Device, error) {
	names := []string{"set_parts", "copy_parts", "reduce_any"}
	for _, bySize := range sumKernels {
		names = append(names, bySize[:]...)
	}
	slices.Sort(names)
	loaded, err := kernels.Load(gpu, "collective", names...)
	if err != nil {
		return nil, err
	}
	d := &Device{team: team, kernels: map[string]cuda.Kernel{}}
	for i, name := range names {
		d.kernels[name] = loaded[i]
	}
	return d, nil
}

// sumKernels are for up to 2, up to 4, and more ranks.
var sumKernels = map[tensor.DType][3]string{
	tensor.Float16:  {"sum_float16_2", "sum_float16_4", "sum_float16_many"},
	tensor.BFloat16: {"sum_bfloat16_2", "sum_bfloat16_4", "sum_bfloat16_many"},
	tensor.Float32:  {"sum_float32_2", "sum_float32_4", "sum_float32_many"},
}

func kernelFor(c *Call) string {
	bySize, special := sumKernels[c.dtype]
	switch {
	case !c.reduces:
		return "copy_parts"
	case special && (c.Reduction.Op == reduce.Sum || c.Reduction.Op == reduce.Avg):
		return bySize[min((c.size-1)/2, 2)]
	}
	return "reduce_any"
}

// Launch enqueues a call that has passed Check, or a Refusal.
// The first one waits until every peer has opened its window.
func (d *Device) Launch(ctx context.Context, plane *nvlink.Plane, stream cuda.Stream, c *Call) error {
	if err := d.team.Begin(); err != nil {
		return err
	}
	view := d.team.View()
	if d.lanes == 0 {
		if err := plane.Map(ctx, view.Others...); err != nil {
			return err
		}
		// Two blocks fit on a multiprocessor, so this leaves half of a shared GPU for other work.
		d.lanes = min(layout.MaxLanes, plane.Share())
	}
	args, blocks := d.arguments(plane.Window, c, view)
	err := plane.Order.Append(stream, func() error {
		if err := d.passParts(stream, c, args); err != nil {
			return err
		}
		return cuda.Launch(stream, d.kernels[kernelFor(c)], cuda.Grid{Blocks: blocks, Threads: layout.LaneThreads + warpThreads}, args)
	})
	if err != nil {
		return d.team.Abandon(err)
	}
	return nil
}

func partOf(given, taken tensor.View) layout.Part {
	return layout.Part{
		Given: layout.Ptr[byte](given.Address()), Taken: layout.Ptr[byte](taken.Address()),
		Sizes: layout.Sizes{Given: uint64(given.Size()), Taken: uint64(taken.Size())},
	}
}

func (d *Device) arguments(window *nvlink.Window, c *Call, view *node.View) (args *layout.CollectiveArgs, blocks int) {
	args = &layout.CollectiveArgs{
		Link: window.Link(), Window: layout.Ptr[layout.CollectiveWindow](window.Local()),
		Header: c.header(view.Members), Whole: partOf(c.given(c.Root), c.taken(c.Root)), Factor: c.Reduction.Factor,
		Rank: int32(c.rank), Size: int32(c.size), Root: int32(c.Root),
		Dtype: uint8(c.dtype), Op: uint8(c.Reduction.Op), SplitsInput: c.splitsInput, Even: c.even(),
	}
	if factor := c.Reduction.FactorAt; factor != nil {
		args.FactorAt, args.FactorDtype = layout.Ptr[byte](factor.Address()), uint8(factor.DType())
	}
	switch {
	case c.splitsOutput:
		args.Take = layout.TakeParts
	case c.relays(c.size, deviceDirectBytes):
		args.Take = layout.TakeRelayed
	case c.reduces:
		args.Take = layout.TakeFolded
	default:
		args.Take = layout.TakeRoot
	}

	most := layout.SlotBytes
	if c.splitsInput {
		most >>= bits.Len(uint(c.size - 1))
	}
	// In these kinds a rank knows only its own sizes, so it must be ready for the largest.
	if c.Kind == Gather || c.Kind == Scatter || c.Kind == AllToAll {
		args.PieceShift = int32(bits.Len(uint(most - 1)))
		return args, d.lanes
	}
	longest := int(args.Header.Longest)
	piece := min(most, max(leastLaneBytes, (longest+d.lanes-1)/d.lanes))
	args.PieceShift = int32(bits.Len(uint(piece - 1)))
	return args, max(1, min(d.lanes, (longest+1<<args.PieceShift-1)>>args.PieceShift))
}

// passParts gives the kernel its parts by value, so that a captured launch keeps them.
func (d *Device) passParts(stream cuda.Stream, c *Call, args *layout.CollectiveArgs) error {
	fill := func(parts []layout.Part, first int) {
		for i := range min(len(parts), c.size-first) {
			parts[i] = partOf(c.given(first+i), c.taken(first+i))
		}
	}
	switch {
	case c.even():
		return nil
	case c.size <= layout.InlineParts:
		fill(args.Parts[:], 0)
		return nil
	}
	var batch layout.PartsArgs
	for first := 0; first < c.size; first += len(batch.Parts) {
		fill(batch.Parts[:], first)
		batch.To = layout.Ptr[layout.Part](uint64(args.Window) + uint64(partsField.Offset+uintptr(first)*partsField.Type.Elem().Size()))
		if err := cuda.Launch(stream, d.kernels["set_parts"], cuda.Grid{Blocks: 1, Threads: len(batch.Parts)}, &batch); err != nil {
			return err
		}
	}
	return nil
}

// ReportedError returns the error for a collective kernel's report.
func ReportedError(words [7]uint64) error {
	first, second := int(words[1]), int(words[2])
	if words[0] == layout.ReportSizesDiffer {
		return sizesDiffer(first, second, words[3], words[5], words[6])
	}
	return callsDiffer(first, second,
		layout.Header{Signature: words[3], Longest: words[5]}, layout.Header{Signature: words[4], Longest: words[6]})
}
