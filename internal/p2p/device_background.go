package p2p

import (
	"errors"
	"time"

	"github.com/mooncake-go/mooncake/internal/cuda"
)

// background keeps a GPU's transfers moving while no stream waits for them. Its kernel ends when
// none is unfinished, and is only launched once the last has ended: work that queues behind a
// waiting kernel can hold up other streams too. The device's mu guards it.
type background struct {
	stream   cuda.Stream
	ended    cuda.Event
	launches uint64
	posted   chan struct{}
}

func (b *background) open(d *Device) (err error) {
	if b.stream, err = d.gpu.NewStream(cuda.Urgent); err != nil {
		return err
	}
	if b.ended, err = d.gpu.NewEvent(false); err != nil {
		return err
	}
	b.posted = make(chan struct{}, 1)
	go b.watch(d)
	return nil
}

func (b *background) close() error {
	close(b.posted)
	return errors.Join(b.ended.Destroy(), b.stream.Destroy())
}

func (b *background) alert() {
	select {
	case b.posted <- struct{}{}:
	default:
	}
}

// start launches the kernel, unless it is running.
func (b *background) start(d *Device, afterPosts bool) error {
	if ended, err := b.ended.Done(); !ended {
		return err
	}
	if afterPosts {
		if err := d.posts.Follow(b.stream, 0); err != nil {
			return err
		}
	}
	b.launches++
	args := d.common
	args.Seat, args.Transfer.Serial = -1, b.launches
	return errors.Join(cuda.Launch(b.stream, d.move, d.moveGrid(0), &args), b.stream.Record(b.ended))
}

// watch serves posts that the kernel missed: it ended before they ran, or they ran in a replay.
// It also maps the windows of new seats, since a replay makes no call that could.
func (b *background) watch(d *Device) {
	const shortestNap, longestNap = 500 * time.Microsecond, 20 * time.Millisecond
	for range b.posted {
		for nap := shortestNap; ; nap = min(nap*5/4, longestNap) {
			time.Sleep(nap)
			if !b.look(d) || len(b.posted) > 0 {
				break
			}
		}
	}
}

// look reports whether a transfer may yet need the kernel.
func (b *background) look(d *Device) (again bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.board == nil {
		return false
	}
	// An error here has ended the routes, and so the transfers.
	_ = d.mapWindows()
	d.settle()
	d.retireWindows()
	if d.running(d.eager) || d.running(d.graphs) {
		if err := b.start(d, false); err != nil {
			_ = d.team.Abandon(err)
			return false
		}
	}
	return len(d.mishaps.unsettled) > 0 || (len(d.graphs) > 0 && d.team.Err() == nil)
}
