package p2p

import (
	"context"
	"errors"
	"math/bits"
	"reflect"

	"github.com/mooncake-go/mooncake/internal/cuda"
	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/layout"
	"github.com/mooncake-go/mooncake/internal/node"
	"github.com/mooncake-go/mooncake/internal/transport/nvlink"
	"github.com/mooncake-go/mooncake/kernels"
)

const (
	// allRingsBytes is shared among the peers, so that a window does not grow with the group.
	allRingsBytes = 16 << 20
	// leastLaneBytes is the least work for which another lane is worth its flags.
	leastLaneBytes = 64 << 10
	// poolSeats is half of the seats: a graph may be replayed while eager transfers run, so they share none.
	poolSeats = layout.MaxTransfers / 2
)

var (
	seatBytes = int(reflect.TypeFor[layout.Seat]().Size())
	pairBytes = int(reflect.TypeFor[layout.Pair]().Size())
)

// DeviceWindowBytes returns how much of a GPU window the transfers of a team of that size use.
func DeviceWindowBytes(size int) int {
	lanes, slotBytes := ringShape(size)
	return layout.MaxTransfers*seatBytes + size*(pairBytes+lanes*layout.RingSlots*slotBytes)
}

func ringShape(size int) (lanes, slotBytes int) {
	perSlot := allRingsBytes / layout.RingSlots >> bits.Len(uint(size-1))
	slotBytes = min(perSlot, leastLaneBytes)
	return min(perSlot/slotBytes, layout.MaxRingLanes), slotBytes
}

// Device launches one team's transfers on a GPU. One goroutine at a time may use it.
//
// A transfer waits for its peer, so each runs on a stream of its own, where it holds up no other.
// Those of one route share a stream, which keeps them in order.
type Device struct {
	team          *node.Team
	gpu           *cuda.Device
	offset        int
	send, receive cuda.Kernel
	eager, graphs []*seat
}

type route struct {
	sending   bool
	peer, tag int
}

type seat struct {
	index  int
	stream cuda.Stream
	route  route
	last   *nvlink.Launch
}

// NewDevice loads the kernels, which use windows from offset on.
func NewDevice(team *node.Team, gpu *cuda.Device, offset int) (*Device, error) {
	loaded, err := kernels.Load(gpu, "transfer", "transfer_send", "transfer_receive")
	if err != nil {
		return nil, err
	}
	return &Device{team: team, gpu: gpu, offset: offset, send: loaded[0], receive: loaded[1]}, nil
}

// Launch starts a message that has passed CheckPeer, after the work that stream has now.
// The first one with a peer waits until that peer has opened its window.
func (d *Device) Launch(ctx context.Context, window *nvlink.Window, stream cuda.Stream, m Message) (*nvlink.Launch, error) {
	if err := window.Map(ctx, m.Peer); err != nil {
		return nil, err
	}
	s, err := d.seatFor(stream, route{m.Sending, m.Peer, m.Tag})
	if err != nil {
		return nil, err
	}
	lanes, slotBytes := ringShape(d.team.Size())
	own, pairsAt := m.shape(), d.offset+layout.MaxTransfers*seatBytes
	args := layout.TransferArgs{
		Link: window.Link(), Seat: layout.Ptr[layout.Seat](window.Local() + uint64(d.offset+s.index*seatBytes)),
		Data: layout.Ptr[byte](m.Data.Address()), Bytes: own.bytes, Dtype: uint32(own.dtype), Tag: uint64(m.Tag),
		PairsAt: uint64(pairsAt), RingsAt: uint64(pairsAt + d.team.Size()*pairBytes),
		Rank: int32(d.team.Rank()), Peer: int32(m.Peer), SeatIndex: int32(s.index),
		RingLanes: int32(lanes), SlotBytes: int32(slotBytes),
	}
	kernel, grid := d.receive, cuda.Grid{Blocks: max(1, min(lanes, int(own.bytes)/leastLaneBytes)), Threads: layout.LaneThreads}
	if m.Sending {
		kernel = d.send
	}
	launch, err := nvlink.Fork(stream, s.stream, func() error { return cuda.Launch(s.stream, kernel, grid, &args) })
	if err != nil {
		return nil, d.team.Abandon(err)
	}
	s.last = launch
	return launch, nil
}

// seatFor returns the route's seat, else one whose last transfer cannot hold this one up, else a new one.
func (d *Device) seatFor(stream cuda.Stream, r route) (*seat, error) {
	capture, err := stream.CaptureID()
	if err != nil {
		return nil, err
	}
	pool, first := &d.eager, 0
	if capture != 0 {
		pool, first = &d.graphs, poolSeats
	}
	for _, s := range *pool {
		if s.route == r {
			return s, nil
		}
	}
	for _, s := range *pool {
		if s.last == nil || s.last.Precedes(stream, capture) {
			s.route = r
			return s, nil
		}
	}
	if len(*pool) == poolSeats {
		return nil, fault.Argument("a group can have unfinished GPU sends and receives for %d combinations of "+
			"peer, direction and tag: wait for some first", poolSeats)
	}
	s := &seat{index: first + len(*pool), route: r}
	if s.stream, err = d.gpu.NewStream(cuda.Urgent); err != nil {
		return nil, err
	}
	*pool = append(*pool, s)
	return s, nil
}

// JoinedAreDone reports whether the transfers that any stream waits for have finished.
func (d *Device) JoinedAreDone() (bool, error) {
	for _, s := range d.eager {
		if s.last != nil && s.last.Joined() {
			if done, err := s.last.Done(); !done {
				return false, err
			}
		}
	}
	return true, nil
}

// Captured reports whether any transfer was captured.
func (d *Device) Captured() bool { return len(d.graphs) > 0 }

// Close waits for the transfers, which the team's end has stopped, and frees their streams.
func (d *Device) Close() (err error) {
	for _, s := range append(d.eager, d.graphs...) {
		err = errors.Join(err, s.stream.Synchronize(), s.stream.Destroy())
	}
	return err
}

// ReportedError returns the error for a transfer kernel's report.
func ReportedError(words [7]uint64) error {
	return mismatch(int(words[1]), int(words[2]), shape{words[5], words[3]}, shape{words[6], words[4]})
}
