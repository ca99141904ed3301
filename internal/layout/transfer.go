package layout

import "sync/atomic"

// The shape of the send and receive kernels.
const (
	// MaxTransfers is how many sends and receives a rank can have unfinished on a GPU. Each has a
	// seat, which the host picks.
	MaxTransfers = 2048
	// MaxRingLanes bounds the lanes of a ring, which have RingSlots slots each. A pair of ranks has two.
	MaxRingLanes = 16
	RingSlots    = 2
	// RefusedDtype marks a send or receive whose arguments were wrong, so that its peer fails too.
	RefusedDtype = 255
)

// Transfer is a send or receive, as the host describes it.
type Transfer struct {
	// Serial tells it from the others that had its seat. It is the same in each replay of a graph.
	Serial     uint64
	Data       Ptr[byte]
	Bytes, Tag uint64
	Peer       int32
	Dtype      uint8
	Sending    bool
}

// Seat holds a posted transfer.
type Seat struct {
	// Ticket counts this rank's posts.
	Ticket   uint64
	Transfer Transfer
	// A receive matches only after the one with ticket AfterTicket, at seat After.
	AfterTicket uint64
	After       int32
	// LanesLeft counts the lanes that have not finished their share.
	LanesLeft uint32
}

// Share is one lane's progress at one seat.
type Share struct {
	// Matched and Done are the last tickets that got so far.
	Matched, Done uint64
	// The share takes steps First to End of the pair's ring, and Next is the one to do.
	First, Next, End uint64
	// OffersSeen is the peer's last offer when a receive last looked for its match.
	OffersSeen uint64
}

// Terms is one side's account of a transfer: the sender's offer, or a lane's answer to it.
type Terms struct {
	// Ticket is the sender's.
	Ticket uint64
	Bytes  uint64
	// Key is the tag in an offer, and the share's first step in an answer.
	Key   uint64
	Dtype uint64
}

// TransferWindow begins the transfers' part of a GPU window. A Pair for each rank follows, and then
// a ring for each.
type TransferWindow struct {
	// Peers write Answers.
	Answers [MaxRingLanes][MaxTransfers]Terms
	Shares  [MaxRingLanes][MaxTransfers]Share
	Seats   [MaxTransfers]Seat
	// A block holds its lane's lock while it moves data.
	Locks [MaxRingLanes]uint32
	// Tickets announces the posts so far, all of which are at seats below SeatsUsed.
	Tickets, SeatsUsed uint64
	// Dismissed is the serial of the last background launch that found nothing Unfinished.
	Dismissed  uint64
	Unfinished uint32
	_          [36]byte
}

// Pair is what a rank keeps for one peer.
type Pair struct {
	// The peer writes these. Offered announces its offers so far, which are at its seats below SeatsUsed.
	Offers             [MaxTransfers]Terms
	Filled, Drained    [MaxRingLanes]uint64
	Offered, SeatsUsed uint64
	_                  [112]byte

	// Each lane counts the steps that it has written to the peer, and promised to read and read from it.
	Written, Promised, Read [MaxRingLanes]uint64
	// Taken holds the low half of the last ticket that each lane matched at each of the peer's seats.
	Taken [MaxRingLanes][MaxTransfers]uint32
}

// Board is pinned memory that shows the host each seat's serial, doubled, plus one while unfinished.
type Board struct {
	Seats [MaxTransfers]atomic.Uint64
}

// TransferArgs is one launch of the kernel that posts a transfer, or of the one that moves data.
type TransferArgs struct {
	Link  Ptr[Link]
	Board Ptr[Board]
	// WindowAt and RingsAt are offsets in every window.
	WindowAt, RingsAt uint64
	Rank              int32
	Lanes, SlotBytes  int32
	// Seat and Transfer say what to post or to wait for. In the background Seat is negative, and
	// only the transfer's serial is set, to count such launches.
	Seat     int32
	Transfer Transfer
}

// Transfers is the section of the send and receive kernels.
var Transfers = Section{
	Constants: []Constant{
		{"MaxTransfers", MaxTransfers}, {"RingSlots", RingSlots}, {"RefusedDtype", RefusedDtype}, {"LaneThreads", LaneThreads},
	},
	Structs: []any{
		(*Transfer)(nil), (*Seat)(nil), (*Share)(nil), (*Terms)(nil), (*TransferWindow)(nil), (*Pair)(nil),
		(*Board)(nil), (*TransferArgs)(nil),
	},
}
