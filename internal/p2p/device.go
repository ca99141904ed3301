package p2p

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"reflect"
	"sync"

	"github.com/mooncake-go/mooncake/internal/cuda"
	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/layout"
	"github.com/mooncake-go/mooncake/internal/memfd"
	"github.com/mooncake-go/mooncake/internal/node"
	"github.com/mooncake-go/mooncake/internal/task"
	"github.com/mooncake-go/mooncake/internal/transport/nvlink"
	"github.com/mooncake-go/mooncake/kernels"
)

const (
	// allRingsBytes is shared among the peers, so that the rings do not grow with the group.
	allRingsBytes = 16 << 20
	mostSlotBytes = 64 << 10
	// MaxUnfinished is half of the seats: a graph may be replayed beside eager transfers, so they share none.
	MaxUnfinished = layout.MaxTransfers / 2
)

func ringsAt(size int) int {
	return int(reflect.TypeFor[layout.TransferWindow]().Size()) + size*int(reflect.TypeFor[layout.Pair]().Size())
}

func ringShape(size int) (lanes, slotBytes int) {
	perSlot := allRingsBytes / layout.RingSlots >> bits.Len(uint(size-1))
	slotBytes = min(perSlot, mostSlotBytes)
	return min(perSlot/slotBytes, layout.MaxRingLanes), slotBytes
}

// DeviceWindowBytes returns how much of a GPU window the transfers of a team of that size use.
func DeviceWindowBytes(size int) int {
	lanes, slotBytes := ringShape(size)
	return ringsAt(size) + size*lanes*layout.RingSlots*slotBytes
}

// Device runs one team's transfers on a GPU. It is safe for concurrent use.
//
// One kernel posts a transfer. Another moves the data of all that are posted: on a stream that
// waits for one of them, or else on a background stream.
type Device struct {
	team       *node.Team
	gpu        *cuda.Device
	link       *nvlink.Window
	post, move cuda.Kernel

	mu sync.Mutex
	// window is nil until the first transfer, which sets up the fields below, and after Close.
	window *nvlink.Window
	common layout.TransferArgs
	pinned []byte
	board  *layout.Board
	posts  *cuda.Order
	// joins follows the last wait on each stream.
	joins         map[uintptr]cuda.Event
	eager, graphs []*Transfer
	serial        uint64
	joinedInGraph bool
	background    background
}

// Transfer is a send or receive that was posted on a GPU.
type Transfer struct {
	device  *Device
	args    layout.TransferArgs
	capture uint64
	// joinedBy is the last stream that waits for the transfer within its own capture, if any.
	joinedBy *cuda.Stream
	// succeeded outlasts the board.
	succeeded bool
}

// NewDevice loads the kernels, which use windows from offset on.
func NewDevice(team *node.Team, gpu *cuda.Device) (*Device, error) {
	loaded, err := kernels.Load(gpu, "transfer", "transfer_post", "transfer_move")
	if err != nil {
		return nil, err
	}
	link, err := nvlink.Open(team, gpu, "transfers on the GPU", DeviceWindowBytes(team.Seating().Capacity))
	return &Device{team: team, gpu: gpu, link: link, post: loaded[0], move: loaded[1]}, err
}

// Err returns the oldest error of a transfer that it has not returned yet, or else the window's.
func (d *Device) Err() error {
	if words, reported := d.link.NextReport(); reported {
		return ReportedError(words)
	}
	return d.link.Err()
}

// Reset precedes a join.
func (d *Device) Reset(context.Context) error { return nil }

// Joined follows a join.
func (d *Device) Joined(context.Context) error { return nil }

func (d *Device) open(window *nvlink.Window) (err error) {
	var board uint64
	if d.pinned, board, err = d.gpu.Pin(); err != nil {
		return err
	}
	if d.posts, err = d.gpu.NewOrder(); err != nil {
		return err
	}
	if err := d.background.open(d); err != nil {
		return err
	}
	lanes, slotBytes := ringShape(d.team.Seating().Capacity)
	d.window, d.board, d.joins = window, memfd.At[layout.Board](d.pinned, 0), map[uintptr]cuda.Event{}
	d.common = layout.TransferArgs{
		Link: window.Link(), Board: layout.Ptr[layout.Board](board),
		RingsAt: uint64(ringsAt(d.team.Seating().Capacity)),
		Rank:    int32(d.team.Rank()), Lanes: int32(lanes), SlotBytes: int32(slotBytes),
	}
	return nil
}

// Post enqueues the start of a message that has passed CheckPeer, and whose peer is mapped.
// Unless the caller will join it at once, its data begins to move in the background.
func (d *Device) Post(ctx context.Context, stream cuda.Stream, m Message, willJoin bool) (*Transfer, error) {
	window := d.link
	if err := window.Install(ctx, d.team.Seating().Seats[m.Peer]); err != nil {
		return nil, d.team.Abandon(err)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.window == nil {
		if err := d.open(window); err != nil {
			return nil, d.team.Abandon(err)
		}
	}
	capture, err := stream.CaptureID()
	if err != nil {
		return nil, d.team.Abandon(err)
	}
	own := m.shape()
	d.serial++
	t := &Transfer{device: d, args: d.common, capture: capture}
	t.args.Transfer = layout.Transfer{
		Serial: d.serial, Data: layout.Ptr[byte](m.Data.Address()), Bytes: own.bytes, Tag: uint64(m.Tag),
		Peer: int32(m.Peer), Dtype: uint8(own.dtype), Sending: m.Sending,
	}
	if err := d.seat(t, stream); err != nil {
		return nil, err
	}
	err = d.posts.Append(stream, func() error {
		return cuda.Launch(stream, d.post, cuda.Grid{Blocks: 1, Threads: layout.LaneThreads}, &t.args)
	})
	if err == nil && !willJoin && capture == 0 {
		err = d.background.start(d, true)
	}
	if err != nil {
		return nil, d.team.Abandon(err)
	}
	d.background.alert()
	return t, nil
}

// seat gives t the first seat whose transfer will have finished before t is posted on stream.
func (d *Device) seat(t *Transfer, stream cuda.Stream) error {
	// The pools take seats in turn, since kernels look at every seat up to the highest in use.
	pool, first := &d.eager, 0
	if t.capture != 0 {
		pool, first = &d.graphs, 1
	}
	for index, last := range *pool {
		follows := last.joinedBy != nil && (*last.joinedBy == stream || last.capture != t.capture)
		if follows || last.finished() {
			(*pool)[index], t.args.Seat = t, int32(first+2*index)
			return nil
		}
	}
	if len(*pool) == MaxUnfinished {
		return d.team.Abandon(fmt.Errorf("mooncake: a group can have at most %d GPU sends and receives that nothing waits for", MaxUnfinished))
	}
	t.args.Seat = int32(first + 2*len(*pool))
	*pool = append(*pool, t)
	return nil
}

func (d *Device) moveGrid() cuda.Grid {
	return cuda.Grid{Blocks: int(d.common.Lanes), Threads: layout.LaneThreads}
}

// finished is never true of a captured transfer. The caller holds mu.
func (t *Transfer) finished() bool {
	if board := t.device.board; !t.succeeded && t.capture == 0 && board != nil {
		shown := board.Seats[t.args.Seat].Load()
		t.succeeded = shown == 2*t.args.Transfer.Serial || shown/2 > t.args.Transfer.Serial
	}
	return t.succeeded
}

// Captured reports whether the transfer is part of a graph, in which it must also be joined.
func (t *Transfer) Captured() bool { return t.capture != 0 }

// Done reports whether the transfer has ended, with the team's error if that cut it short.
// One that was captured has: it only runs in replays.
func (t *Transfer) Done() (bool, error) {
	d := t.device
	d.mu.Lock()
	defer d.mu.Unlock()
	if t.Captured() || t.finished() {
		return true, nil
	}
	if d.window == nil {
		return true, d.team.Err()
	}
	failure := d.window.Err()
	if failure == nil {
		return false, nil
	}
	// Its memory is free only once no kernel can be copying.
	if quiet, err := d.quiet(); !quiet {
		return err != nil, err
	}
	return true, failure
}

// Join holds back a stream's later work until the transfer has ended.
func (t *Transfer) Join(_ context.Context, stream cuda.Stream) error {
	d := t.device
	d.mu.Lock()
	defer d.mu.Unlock()
	if t.finished() {
		return nil
	}
	if d.window == nil {
		return d.team.Err()
	}
	if stream.Device != d.gpu {
		return fault.Argument("the stream is on device cuda:%d, but this group uses cuda:%d", stream.Device.Ordinal, d.gpu.Ordinal)
	}
	capture, err := stream.CaptureID()
	if err != nil {
		return err
	}
	if err := errors.Join(d.posts.Follow(stream, capture), cuda.Launch(stream, d.move, d.moveGrid(), &t.args)); err != nil {
		return d.team.Abandon(err)
	}
	if capture == t.capture {
		t.joinedBy = &stream
	}
	if capture != 0 {
		d.joinedInGraph = true
		return nil
	}
	event, known := d.joins[stream.Handle]
	if !known {
		if event, err = d.gpu.NewEvent(false); err != nil {
			return err
		}
		d.joins[stream.Handle] = event
	}
	return stream.Record(event)
}

// JoinedAreDone reports whether every stream that waits for a transfer has got past it.
func (d *Device) JoinedAreDone() (bool, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.joinedAreDone()
}

func (d *Device) joinedAreDone() (bool, error) {
	for stream, event := range d.joins {
		if done, err := event.Done(); !done {
			return false, err
		}
		_ = event.Destroy()
		delete(d.joins, stream)
	}
	return true, nil
}

// quiet reports whether every kernel that was launched outside a graph has ended.
func (d *Device) quiet() (bool, error) {
	for _, done := range []func() (bool, error){d.joinedAreDone, d.posts.Last().Done, d.background.ended.Done} {
		if ended, err := done(); !ended {
			return false, err
		}
	}
	return true, nil
}

// Close follows the team's end, which has stopped every kernel's wait.
func (d *Device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.window == nil {
		return d.link.Close()
	}
	err := task.Poll(context.Background(), d.quiet)
	if d.joinedInGraph || len(d.graphs) > 0 {
		// A replay may be running on any stream.
		err = errors.Join(err, d.gpu.Synchronize())
	}
	for _, t := range d.eager {
		t.finished()
	}
	d.posts.Destroy()
	d.gpu.Unpin(d.pinned)
	d.window, d.board = nil, nil
	return errors.Join(err, d.background.close(), d.link.Close())
}

// ReportedError returns the error for a transfer kernel's report.
func ReportedError(words [7]uint64) error {
	return mismatch(int(words[1]), int(words[2]), shape{words[5], words[3]}, shape{words[6], words[4]})
}
