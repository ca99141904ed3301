package layout

const (
	// MaxTransfers is how many sends and receives a rank can have running on a GPU at once. Each has
	// a seat, which its launcher picks.
	MaxTransfers = 128
	// A pair of ranks has one ring for each direction, of RingSlots slots for each of its lanes.
	MaxRingLanes = 16
	RingSlots    = 2
	// RefusedDtype marks a send or receive whose arguments were wrong, so that its peer fails too.
	RefusedDtype = 255
)

// Terms is one side's account of a transfer: an offer from the sender, or the receiver's answer.
type Terms struct {
	// Sequence is that of the sender's seat, and is written last.
	Sequence uint64
	Bytes    uint64
	// Key is the tag in an offer, and the ring's count of steps so far in an answer.
	Key   uint64
	Dtype uint64
}

// Seat is the state that the blocks of one send or receive share.
type Seat struct {
	// Finished counts the launches that had this seat.
	Finished uint64
	// Match is what the receiver's first block found, for its others.
	Match       Terms
	BlocksEnded uint32
	_           [84]byte
}

// Pair is what a rank keeps for one peer.
type Pair struct {
	// The peer writes these. Offers are at the peer's seats, and Answers at this rank's.
	Offers, Answers [MaxTransfers]Terms
	Filled, Drained [MaxRingLanes]uint64

	// Taken holds the sequence of the last offer that was matched at each seat. Busy locks the ring
	// from the peer, which has carried Steps steps.
	Taken [MaxTransfers]uint64
	Steps uint64
	Busy  uint32
	_     [116]byte
}

// TransferArgs is one launch of the send or receive kernel.
type TransferArgs struct {
	Link Ptr[Link]
	Seat Ptr[Seat]
	Data Ptr[byte]
	// PairsAt and RingsAt are offsets in every window, of a Pair and a ring for each rank.
	PairsAt, RingsAt uint64
	Bytes, Tag       uint64

	Rank, Peer, SeatIndex int32
	Dtype                 uint32
	RingLanes, SlotBytes  int32
}

// Transfers is the section of the send and receive kernels.
var Transfers = Section{
	Constants: []Constant{
		{"MaxTransfers", MaxTransfers}, {"RingSlots", RingSlots}, {"RefusedDtype", RefusedDtype}, {"LaneThreads", LaneThreads},
	},
	Structs: []any{(*Terms)(nil), (*Seat)(nil), (*Pair)(nil), (*TransferArgs)(nil)},
}
