package layout

import (
	"strings"

	"github.com/mooncake-go/mooncake/internal/reduce"
	"github.com/mooncake-go/mooncake/tensor"
)

// The shape of the collective kernel.
const (
	// AttemptShift is where a signal's stamp holds its attempt, above the count of rounds.
	AttemptShift = 48

	// MaxLanes bounds the grid. A lane is a block in which LaneThreads threads move data. It waits only for the same lane of its peers.
	// Each step moves at most SlotBytes through one of its LaneSlots slots.
	MaxLanes    = 64
	LaneThreads = 256
	SlotBytes   = 32 << 10
	LaneSlots   = 8

	// InlineParts is how many ranks' parts fit in a launch's arguments.
	InlineParts = 16
)

// How a collective makes its output.
const (
	// TakeParts copies from each member to a part of its own.
	TakeParts = iota
	// TakeRoot copies from the root.
	TakeRoot
	// TakeFolded reduces every member's term.
	TakeFolded
	// TakeRelayed copies from each member the shard that it reduced.
	TakeRelayed
)

// What a report is about. The words after the first are two ranks, their signatures and their sizes.
const (
	ReportCallsDiffer = iota + 1
	ReportSizesDiffer
	ReportTransferDiffers
)

// Header is what the ranks of a collective compare.
type Header struct {
	// Signature holds the kind, dtype, reduction and root.
	Signature uint64
	// Longest is the most bytes that this rank gives to or takes from any one rank.
	Longest uint64
	// Balance sums to zero over the ranks if each pair agrees on its sizes.
	Balance uint64
}

// Sizes is the bytes that a rank gives to and takes from another.
type Sizes struct{ Given, Taken uint64 }

// Part is what a rank gives to and takes from another.
type Part struct {
	Given, Taken Ptr[byte]
	Sizes        Sizes
}

// CollectiveWindow begins a GPU window.
type CollectiveWindow struct {
	// Only the owner uses these. Calls and Rounds count those of finished launches.
	Calls, Rounds uint64
	LanesBegun    uint32
	_             [108]byte
	Parts         [MaxRanks]Part

	// Peers write these, each at its own rank. The first index of Headers is the call's parity.
	Headers [2][MaxRanks][4]uint64
	Flags   [MaxLanes][MaxRanks]uint64

	// Peers read these.
	Sizes [2][MaxRanks]Sizes
	Slots [LaneSlots][MaxLanes][SlotBytes]byte
}

// CollectiveArgs is one launch of the collective kernel.
type CollectiveArgs struct {
	Link   Ptr[Link]
	Window Ptr[CollectiveWindow]
	Header Header
	// Whole is the input, unless SplitsInput, and the output, unless Take is TakeParts.
	Whole    Part
	Factor   float64
	FactorAt Ptr[byte]

	Rank, Size, Root int32
	// PieceShift is the logarithm of the bytes of each part that a lane moves in a step.
	PieceShift             int32
	Take                   uint8
	Dtype, Op, FactorDtype uint8
	SplitsInput, Even      bool
	Parts                  [InlineParts]Part
}

// PartsArgs is one launch of the kernel that fills CollectiveWindow.Parts, for groups too large
// for CollectiveArgs.Parts.
type PartsArgs struct {
	To    Ptr[Part]
	Parts [64]Part
}

// Reports is the section that names what a report is about.
var Reports = Section{Constants: []Constant{
	{"ReportCallsDiffer", ReportCallsDiffer}, {"ReportSizesDiffer", ReportSizesDiffer},
	{"ReportTransferDiffers", ReportTransferDiffers},
}}

// Collectives is the section of the collective kernel.
var Collectives = Section{
	Constants: append([]Constant{
		{"AttemptShift", AttemptShift}, {"LaneThreads", LaneThreads}, {"SlotBytes", SlotBytes},
		{"LaneSlots", LaneSlots}, {"InlineParts", InlineParts},
		{"TakeParts", TakeParts}, {"TakeRoot", TakeRoot}, {"TakeFolded", TakeFolded}, {"TakeRelayed", TakeRelayed},
	}, append(enumerate(tensor.Complex128), enumerate(reduce.Xor)...)...),
	Structs: []any{(*Header)(nil), (*Sizes)(nil), (*Part)(nil), (*CollectiveWindow)(nil), (*CollectiveArgs)(nil), (*PartsArgs)(nil)},
}

// enumerate names the values from 0 to last, as in "PremulSum" for "premul_sum".
func enumerate[E interface {
	~uint8
	String() string
}](last E) (constants []Constant) {
	for value := range last + 1 {
		var name strings.Builder
		for word := range strings.SplitSeq(value.String(), "_") {
			name.WriteString(strings.ToUpper(word[:1]) + word[1:])
		}
		constants = append(constants, Constant{name.String(), int(value)})
	}
	return constants
}
